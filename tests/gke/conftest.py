from lab.k8s_fixtures import *  # noqa: F403
