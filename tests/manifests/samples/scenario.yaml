until: 3600
config:
  actions: [allocate, backfill]
events:
  - type: node.joined
    name: n1
    resources:
      cpu: 4
  - at: 5
    type: job.submitted
    name: first
    runs_for: 1200
    tasks:
      - replicas: 4
        requests:
          cpu: 1
  - at: 7.5
    type: job.submitted
    name: second
    runs_for: 30
    exit_code: 3
    tasks:
      - requests:
          cpu: 2
