// The run's tests and attempts.

const data = JSON.parse(byId("data").textContent);
const { run, texts } = data;
const isFailure = (status) => status === "failed" || status === "error";

const tests = data.tests.name.map((name, place) => ({
  name,
  place,
  status: data.statuses[data.tests.status[place]],
  attempts: [],
  leaks: [],
  duration: 0,
  memory: 0,
  gpuMemory: 0,
  ranks: 1,
  matches: true,
}));

const NOTHING_MORE = { cause: "", message: 0, sections: [], leaks: [], properties: [] };
const attempts = data.attempts.test.map((owner, place) => {
  const columns = data.attempts;
  const test = tests[owner];
  const attempt = {
    test,
    status: data.statuses[columns.status[place]],
    start: columns.start[place],
    duration: columns.duration[place],
    setup: columns.setup[place],
    lanes: columns.lanes[place],
    memory: columns.memory[place],
    gpuMemory: columns.gpuMemory[place],
    rest: columns.rest[place] ? { ...NOTHING_MORE, ...columns.rest[place] } : NOTHING_MORE,
  };
  test.attempts.push(attempt);
  test.duration = attempt.duration;
  test.memory = attempt.memory ?? 0;
  test.gpuMemory = attempt.gpuMemory;
  test.ranks = attempt.lanes.length || 1;
  for (const leak of attempt.rest.leaks) {
    if (!test.leaks.includes(texts[leak])) test.leaks.push(texts[leak]);
  }
  return attempt;
});

for (const test of data.tests.undecided.map((place) => tests[place])) {
  test.remark = test.status === "error" ? `this test was running, and ${run.ending}` : run.ending;
}

const nodeOfLane = [];
for (const node of data.nodes) for (const lane of node.lanes) nodeOfLane[lane] = node.name;
const nodesOf = (attempt) => [...new Set(attempt.lanes.map((lane) => nodeOfLane[lane]))].join(", ");
const workerOf = (attempt) => data.lanes[attempt?.lanes[0]] ?? "";
const findings = (kind) => data.findings.filter((finding) => finding.kind === kind);

/** A test that passed in the end shows why it failed before. */
function messageOf(test) {
  const told = test.attempts.findLast((attempt) => attempt.rest.message);
  return test.remark ?? texts[told?.rest.message ?? 0];
}

const CAUSES = {
  crash: "crashed",
  timeout: "timed out",
  "cuda-error": "CUDA error",
  "out-of-memory": "ran out of memory",
  "warm-children": "failed only with warm children",
  contention: "ran out of memory beside other tests",
  unmet: "needs more than the machine has",
};

const causeOf = ({ cause }) => CAUSES[cause] ?? cause;
