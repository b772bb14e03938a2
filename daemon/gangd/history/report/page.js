// The page's state and its controls. Users' text only ever enters it as text nodes.

const MOST_JOBS_LISTED = 25;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const whole = { start: data.start, end: Math.max(data.end, data.start + 1000) };
const state = { view: whole, selected: null, boxes: [], dragFrom: null };

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...[children].flat());
  return made;
}

function row(tag, cells) {
  return element("tr", cells.map((cell) => element(tag, cell)));
}

const samples = data.samples.map(([ms, total, held]) => ({
  ms,
  total: new Map(total),
  held: new Map(held.map(([queue, amounts]) => [queue, new Map(amounts)])),
}));
const queues = [...new Set(data.jobs.map((job) => job.queue))].sort();
const resources = [...new Set(data.samples.flatMap(([, total]) => total.map(([name]) => name)))].sort();
const lanes = data.nodes.map((name) => ({ name, blocks: [] }));
data.jobs.forEach((job, index) => {
  const base = colourOf(queues.length > 1 ? queues.indexOf(job.queue) : index % PALETTE.length);
  job.colour = `color-mix(in srgb, ${base}, black ${(index % 3) * 11}%)`;
  for (const [node, start, end, share] of job.blocks) {
    lanes[node].blocks.push({ job, start, end: end === data.end ? whole.end : end, share });
  }
});
for (const lane of lanes) lane.top = stack(lane.blocks);
const laneHeight = Math.max(16, Math.min(420, Math.floor(420 / lanes.length)));

function shareSteps(resource, among) {
  return samples.map(({ ms, total, held }) => {
    const used = among.reduce((sum, queue) => sum + (held.get(queue)?.get(resource) ?? 0), 0);
    return [ms, used / (total.get(resource) || Infinity)];
  });
}

function waitingSeries() {
  const changes = new Map();
  for (const [reason, start, end] of data.jobs.flatMap((job) => job.waits)) {
    if (!changes.has(reason)) changes.set(reason, []);
    changes.get(reason).push([start, 1], ...(end === null ? [] : [[end, -1]]));
  }
  return [...changes].map(([name, edges]) => {
    let count = 0;
    return [name, edges.sort((a, b) => a[0] - b[0]).map(([ms, change]) => [ms, (count += change)])];
  });
}

const charts = new Map();
function setChart(id, named, options) {
  const series = named.map(([name, steps], index) => ({ name, steps, colour: colourOf(index) }));
  charts.set(id, { series, options });
  const keys = series.slice(0, 12).map(({ name, colour }) => {
    return element("span", [element("i", [], { style: `background: ${colour}` }), name]);
  });
  byId(`${id}-legend`).replaceChildren(...keys);
}

function setShares() {
  const named = queues.map((queue) => [queue, shareSteps(byId("resource").value, [queue])]);
  setChart("shares", named, { stacked: true, isShare: true });
}

function drawNodes() {
  const { view, selected } = state;
  state.boxes = drawLanes(byId("nodes"), lanes, view, laneHeight, byId("lanes").scrollTop, selected);
}

function draw() {
  drawAxis(byId("axis"), state.view);
  drawNodes();
  for (const [id, { series, options }] of charts) drawSeries(byId(id), series, state.view, options);
  byId("reset").hidden = state.view === whole;
}

function zoom(view) {
  state.view = view;
  draw();
}

function select(job) {
  state.selected = job;
  byId("story").hidden = !job;
  if (job) {
    const lines = job.story.map(([ms, type, reason, count, message]) => {
      const heading = element("b", count > 1 ? `${reason} ×${count}` : reason);
      return element("p", [element("time", clock(ms)), heading, message], { className: type });
    });
    const facts = `${job.phase}. ${job.owner}, queue ${job.queue}. ${job.requests}`;
    byId("story").replaceChildren(element("h2", job.name), element("p", facts), ...lines);
  }
  drawNodes();
}

function reveal(job) {
  if (job?.blocks.length) byId("lanes").scrollTop = (job.blocks[0][0] - 8) * laneHeight;
  select(job);
}

const byWait = [...data.jobs].sort((a, b) => b.waited - a.waited);
function listJobs() {
  const wanted = byId("search").value.trim().toLowerCase();
  const found = byWait.filter((job) => `${job.name} ${job.owner} ${job.queue}`.toLowerCase().includes(wanted));
  const rows = found.slice(0, MOST_JOBS_LISTED).map((job) => {
    const link = element("button", job.name, { onclick: () => reveal(job) });
    return row("td", [link, job.queue, job.phase, duration(job.waited)]);
  });
  byId("jobs").replaceChildren(row("th", ["job", "queue", "phase", "waited"]), ...rows);
}

function jobUnder({ target, offsetX: x, offsetY: y }) {
  if (target !== byId("nodes")) return null;
  return state.boxes.findLast((box) => x >= box.x - 1 && x <= box.x + box.w + 1 && y >= box.y && y <= box.y + box.h)?.job;
}

for (const canvas of document.querySelectorAll("canvas")) {
  const timeOf = (x) => timeAt(state.view, canvas.clientWidth, x);
  canvas.onmousedown = (event) => (state.dragFrom = event.offsetX);
  canvas.onmouseup = (event) => {
    const [from, to] = [state.dragFrom ?? event.offsetX, event.offsetX].sort((a, b) => a - b);
    state.dragFrom = null;
    if (to - from < 6) select(jobUnder(event));
    else if (timeOf(to) - timeOf(from) > 10) zoom({ start: timeOf(from), end: timeOf(to) });
  };
  canvas.onmousemove = (event) => {
    const times = [state.dragFrom, event.offsetX].filter((x) => x !== null).map((x) => clock(timeOf(x)));
    const text = [jobUnder(event)?.name, times.join(" to ")].filter(Boolean).join(", ");
    const style = `left: ${event.clientX + 12}px; top: ${event.clientY + 12}px`;
    Object.assign(byId("tip"), { hidden: false, textContent: text, style });
  };
  canvas.onmouseleave = () => (byId("tip").hidden = true);
}
byId("reset").onclick = () => zoom(whole);
byId("lanes").onscroll = drawNodes;
byId("search").oninput = listJobs;
byId("resource").onchange = () => (setShares(), draw());
window.onresize = draw;

const columns = [...new Set(data.figures.flatMap(([, figures]) => Object.keys(figures)))];
const corner = (text) => (data.figures.length > 1 ? [text] : []);
byId("figures").append(
  row("th", [...corner(""), ...columns]),
  ...data.figures.map(([name, figures]) => row("td", [...corner(name), ...columns.map((column) => figures[column] || "-")])),
);
byId("title").textContent = `${data.title}, ${clock(data.start)} to ${clock(data.end)}`;
byId("notes").textContent = data.notes.join(" ");
byId("resource").append(...resources.map((name) => element("option", name, { selected: name === "gpu" })));
const shown = Math.min(420, lanes.length * laneHeight);
byId("nodes").style.height = `${shown}px`;
byId("spacer").style.height = `${lanes.length * laneHeight - shown}px`;
setChart("utilisation", resources.map((name) => [name, shareSteps(name, queues)]), { isShare: true });
setChart("waiting", waitingSeries(), { stacked: true });
setShares();
listJobs();
draw();
reveal(data.jobs.findLast((job) => `#${job.name}` === location.hash));
