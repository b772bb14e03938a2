- about: Reclaim takes one surplus task rather than a whole gang of lower priority.
  config: {actions: "allocate, reclaim"}
  events:
    - {type: node.joined, name: n1, resources: {cpu: 10}}
    - {type: queue.configured, name: b}
    - {type: job.submitted, name: gang, tasks: [{replicas: 8, requests: {cpu: 1}}]}
    - {type: job.submitted, name: elastic, priority: 1, min_available: 1, tasks: [{replicas: 2, requests: {cpu: 1}}]}
    - {at: 1, type: job.submitted, name: claim, queue: b, tasks: [{requests: {cpu: 1}}]}
  expect: {evicted: {elastic: 1}, running: {claim: 1}}

- about: A victim's message gives the cause that lasts.
  config: {actions: "allocate, preempt"}
  events:
    - {type: node.joined, name: n1, resources: {cpu: 4}}
    - {type: job.submitted, name: low, tasks: [{replicas: 4, requests: {cpu: 1}}]}
    - {at: 1, type: job.submitted, name: urgent, priority: 5, tasks: [{requests: {cpu: 1}}]}
  expect: {evicted: {low: 4}, message: {low: "Needs 4 cpu, 3 are free."}}

- about: A name is free in the instant in which its job finishes or is cancelled.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 1}}
    - {type: job.submitted, name: a, runs_for: 5, tasks: [{requests: {cpu: 1}}]}
    - {type: job.submitted, name: b, tasks: [{requests: {cpu: 2}}]}
    - {at: 5, type: job.submitted, name: a, runs_for: 5, tasks: [{requests: {cpu: 1}}]}
    - {at: 7, type: job.cancelled, job: b}
    - {at: 7, type: job.submitted, name: b, tasks: [{requests: {cpu: 1}}]}
    - {at: 10, type: job.cancelled, job: a}
  expect: {starts: {a: 5, b: 10}, phase: {a: Completed}}

- about: A job that waits for both its capability and nodes reserves both.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 4}}
    - {type: queue.configured, name: q, priority: 1, capability: {cpu: 4}}
    - {type: job.submitted, name: r, queue: q, time_limit: 20, runs_for: 20, tasks: [{requests: {cpu: 2}}]}
    - {at: 1, type: job.submitted, name: big, queue: q, tasks: [{requests: {cpu: 4}}]}
    - {at: 2, type: job.submitted, name: endless, tasks: [{requests: {cpu: 2}}]}
  expect: {starts: {big: 20}}

- about: A job that waits for nodes also keeps its queue's capability.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 4}, labels: {fast: "yes"}}
    - {type: node.joined, name: n2, resources: {cpu: 4}}
    - {type: queue.configured, name: q, capability: {cpu: 4}}
    - {type: job.submitted, name: r, time_limit: 20, runs_for: 20, tasks: [{requests: {cpu: 4}}]}
    - {at: 1, type: job.submitted, name: big, queue: q, tasks: [{requests: {cpu: 4}, node_selector: {fast: "yes"}}]}
    - {at: 2, type: job.submitted, name: endless, queue: q, tasks: [{requests: {cpu: 2}}]}
  expect: {starts: {big: 20}}

- about: A job that waits for what a guarantee leaves reserves that.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 8}}
    - {type: queue.configured, name: g, guarantee: {cpu: 4}}
    - {type: job.submitted, name: r, time_limit: 20, runs_for: 20, tasks: [{requests: {cpu: 2}}]}
    - {at: 1, type: job.submitted, name: big, tasks: [{requests: {cpu: 4}}]}
    - {at: 2, type: job.submitted, name: endless, tasks: [{requests: {cpu: 2}}]}
    - {at: 3, type: job.submitted, name: guaranteed, queue: g, tasks: [{requests: {cpu: 4}}]}
  expect: {starts: {big: 20, guaranteed: 3}}

- about: No start is dated that a guarantee would prevent.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 8}}
    - {type: queue.configured, name: g, guarantee: {cpu: 2}}
    - {type: job.submitted, name: service, tasks: [{requests: {cpu: 2}}]}
    - {type: job.submitted, name: r, time_limit: 20, runs_for: 20, tasks: [{requests: {cpu: 2}}]}
    - {at: 1, type: job.submitted, name: big, tasks: [{requests: {cpu: 5}}]}
    - {at: 2, type: job.submitted, name: small, tasks: [{requests: {cpu: 2}}]}
  expect: {starts: {small: 2}}

- about: Shrunk guarantees leave no GPU idle.
  events:
    - {type: node.joined, name: n1, resources: {gpu: 3}}
    - {type: queue.configured, name: a, guarantee: {gpu: 2}}
    - {type: queue.configured, name: b, guarantee: {gpu: 2}}
    - {type: job.submitted, name: x, queue: a, min_available: 1, tasks: [{replicas: 3, requests: {gpu: 1}}]}
    - {type: job.submitted, name: y, queue: b, min_available: 1, tasks: [{replicas: 3, requests: {gpu: 1}}]}
  expect: {running: {x: 2, y: 1}}

- about: A guarantee is kept inside its parent's capability.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 16}}
    - {type: queue.configured, name: parent, capability: {cpu: 6}}
    - {type: queue.configured, name: a, parent: parent, guarantee: {cpu: 4}}
    - {type: queue.configured, name: b, parent: parent}
    - {type: job.submitted, name: hog, queue: b, min_available: 1, tasks: [{replicas: 6, requests: {cpu: 1}}]}
    - {at: 5, type: job.submitted, name: guaranteed, queue: a, tasks: [{replicas: 4, requests: {cpu: 1}}]}
  expect: {running: {hog: 2, guaranteed: 4}}

- about: Nothing is bound only to be reclaimed.
  config: {actions: "allocate, reclaim"}
  events:
    - {type: node.joined, name: n1, resources: {cpu: 4}}
    - {type: queue.configured, name: b}
    - {type: job.submitted, name: large, tasks: [{replicas: 4, requests: {cpu: 1}}]}
    - {type: job.submitted, name: modest, queue: b, tasks: [{replicas: 2, requests: {cpu: 1}}]}
  expect: {running: {large: 0, modest: 2}}

- about: A queue that is above its share only in what the claimant does not ask for loses nothing.
  config: {actions: "allocate, reclaim", tiers: [{plugins: [{name: capacity}]}]}
  events:
    - {type: node.joined, name: n1, resources: {cpu: 16, gpu: 4}}
    - {type: queue.configured, name: a, deserved: {cpu: 2, gpu: 4}}
    - {type: queue.configured, name: b, deserved: {cpu: 2, gpu: 2}}
    - {type: job.submitted, name: x, queue: a, min_available: 1, tasks: [{replicas: 4, requests: {cpu: 1, gpu: 1}}]}
    - {at: 1, type: job.submitted, name: y, queue: b, tasks: [{replicas: 2, requests: {gpu: 1}}]}
  expect: {running: {x: 4, y: 0}}

- about: A failure long after the loss of a surplus task is the job's own.
  events:
    - {type: node.joined, name: n1, resources: {cpu: 1}}
    - {type: node.joined, name: n2, resources: {cpu: 1}}
    - {type: job.submitted, name: a, min_available: 1, runs_for: 30, exit_code: 1, tasks: [{replicas: 2, requests: {cpu: 1}}]}
    - {at: 5, type: node.left, name: n2}
  expect: {phase: {a: Failed}}

- about: No eviction is made that its victim would only pass on.
  config: {actions: "allocate, preempt"}
  events:
    - {type: node.joined, name: n1, resources: {cpu: 4}}
    - {type: job.submitted, name: gang, tasks: [{replicas: 3, requests: {cpu: 1}}]}
    - {type: job.submitted, name: single, priority: 1, tasks: [{requests: {cpu: 1}}]}
    - {at: 1, type: job.submitted, name: urgent, priority: 5, tasks: [{requests: {cpu: 1}}]}
  expect: {evicted: {gang: 3}, running: {urgent: 1, single: 1}}
