# One night in a lab of two machines, shared by two teams.
events:
  - {type: node.joined, name: gpu1, resources: {cpu: 64, gpu: 8}}
  - {type: node.joined, name: gpu2, resources: {cpu: 64, gpu: 8}}
  - {type: queue.configured, name: speech}
  - {type: queue.configured, name: vision}
  - {type: job.submitted, name: sweep, queue: speech, array: true, runs_for: 6h, time_limit: 8h,
     tasks: [{replicas: 12, requests: {cpu: 4, gpu: 1}}]}
  - {at: 1h, type: job.submitted, name: train, queue: vision, runs_for: 3h, time_limit: 4h,
     tasks: [{replicas: 4, requests: {cpu: 8, gpu: 2}}]}
  - {at: 2h, type: job.submitted, name: notebook, queue: speech, runs_for: 1h, time_limit: 2h,
     tasks: [{requests: {cpu: 2, gpu: 1}}]}
