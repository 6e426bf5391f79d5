# For `dibs plan`: vision has borrowed all four GPUs, and speech now wants its two.
nodes:
  - {name: box, resources: {cpu: 32, nvidia.com/a100: 4}}
queues:
  - {name: vision, spec: {deserved: {nvidia.com/gpu: 2}}}
  - {name: speech, spec: {deserved: {nvidia.com/gpu: 2}}}
jobs:
  - {id: detect, queue: vision, resources: {nvidia.com/gpu: 2}, running_on: [box]}
  - {id: segment, queue: vision, resources: {nvidia.com/gpu: 2}, running_on: [box]}
  - {id: transcribe, queue: speech, resources: {nvidia.com/gpu: 2}}
  - {id: translate, queue: speech, resources: {nvidia.com/gpu: 1}}
