"""The programs behind `k8s-lab`."""
