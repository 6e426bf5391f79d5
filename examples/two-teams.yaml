# Two teams share four GPUs. Each can always get two, and may borrow the other's while they idle.
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: vision
spec:
  deserved:
    nvidia.com/gpu: 2
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: speech
spec:
  deserved:
    nvidia.com/gpu: 2
