"""From a Plan to Kubernetes objects. All of it is pure, and contacts nothing."""
