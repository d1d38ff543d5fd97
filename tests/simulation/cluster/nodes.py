"""Start two Ray nodes, print their address, and keep them until standard input closes."""

import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(num_cpus=1, include_dashboard=False)
cluster.add_node(num_cpus=1)
print(cluster.address, flush=True)
sys.stdin.read()
