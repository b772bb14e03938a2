- type: node.joined
  name: n1
  resources:
    cpu: 16
    memory: 64Gi
    gpu: 2
  labels:
    rack: r1
  taints:
    - key: reserved
      effect: NoSchedule
- type: queue.configured
  name: vision
  weight: 3
  reclaimable: false
  capability:
    cpu: 1200
- type: job.submitted
  name: train
  queue: vision
  priority: 1500
  time_limit: 1h30m
  gates:
    - dataset
  tasks:
    - role: worker
      replicas: 4
      requests:
        cpu: 2.5
        gpu: 0.5
      tolerations:
        - key: reserved
      command: [python, train.py, --epochs, "10"]
      env:
        CITY: Zürich
- type: gate.removed
  job: train
  gate: dataset
