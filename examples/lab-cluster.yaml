# Four teams share 48 GPUs. lab-trace.csv has two weeks of their jobs, which are made up.
nodes:
  - {name: box, count: 6, resources: {nvidia.com/gpu: 8}}
queues:
  - {name: vision, spec: {deserved: {nvidia.com/gpu: 16}}}
  - {name: speech, spec: {deserved: {nvidia.com/gpu: 8}}}
  - {name: language, spec: {deserved: {nvidia.com/gpu: 16}}}
  - {name: students, spec: {deserved: {nvidia.com/gpu: 8}}}
