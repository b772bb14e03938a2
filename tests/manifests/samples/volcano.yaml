apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: speech
spec:
  weight: 4
  reclaimable: false
  capability:
    cpu: 64
    nvidia.com/gpu: 8
---
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: transcribe
  annotations:
    volcano.sh/preemptable: "false"
spec:
  queue: speech
  minAvailable: 3
  maxRetry: 2
  plugins:
    env: []
    svc: []
  policies:
    - event: PodEvicted
      action: RestartJob
  tasks:
    - name: head
      replicas: 1
      policies:
        - event: TaskCompleted
          action: CompleteJob
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: example.org/speech:1.10
              args: [--shards, "2"]
    - name: decoder
      replicas: 2
      template:
        spec:
          restartPolicy: OnFailure
          nodeSelector:
            disk: ssd
          tolerations:
            - key: reserved
              operator: Exists
          containers:
            - name: decoder
              image: example.org/speech:1.10
              env:
                - name: BEAM
                  value: "8"
              resources:
                requests:
                  cpu: 1500m
                limits:
                  memory: 4Gi
                  nvidia.com/gpu: 1
