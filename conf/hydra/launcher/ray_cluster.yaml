# Run a sweep's jobs on a Ray cluster that is already up (the `ray` extra).
defaults:
  - ray

ray:
  init:
    address: ${oc.env:RAY_ADDRESS,auto}
    object_store_memory: null  # Ray refuses it when joining a cluster
  remote:
    num_cpus: 1
    num_gpus: 0
