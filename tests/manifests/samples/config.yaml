actions: "enqueue, allocate, backfill, preempt"
tiers:
  - plugins:
      - name: priority
        arguments:
          urgent_from: 1000
      - name: gang
        enableJobOrder: false
  - plugins:
      - name: predicates
        arguments:
          predicate.PodAffinityEnable: false
      - name: reservation
        arguments:
          after: 10m
      - name: binpack
        arguments:
          binpack.weight: 2.5
          binpack.resources: nvidia.com/gpu
          binpack.resources.nvidia.com/gpu: 3
      - name: resource-strategy-fit
        arguments:
          resources:
            cpu:
              type: MostAllocated
              weight: 2
