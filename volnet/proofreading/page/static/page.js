// The panel, and the Neuroglancer beside it. actions.py says what each request does.

const COLOURS = { 1: "#ff8a1f", 2: "#1fa2ff", 3: "#2ee66b" }; // orange, blue, checked
const OPACITY = 0.35, OTHERS_OPACITY = 0.12;
const POLL_MS = 1000;
// A question takes no answer before it can have been seen, so a key that bounces answers only one.
const LEAST_SEEN_MS = 250, MOST_LOADING_MS = 5000;
const RINGS = `void main() {
  setPointMarkerSize(22.0); setPointMarkerBorderWidth(2.0);
  setPointMarkerColor(vec4(1, 1, 1, 0)); setPointMarkerBorderColor(vec4(1, 1, 1, 1));
}`;
const STOPPED = "volnet does not answer. Every answer that was shown as saved is on the disk. " +
  "Check any tunnel, or start volnet proofread again and open its new address.";

const $ = (selector) => document.querySelector(selector);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const source = (path) => `precomputed://${new URL(path, location.href)}`;
const specification = (url) => ({ url, enableDefaultSubsources: true, subsources: new Map() });
const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const count = (number) => number.toLocaleString("en");

if (document.readyState !== "complete") await new Promise((resolve) => addEventListener("load", resolve));
const frame = $("iframe").contentWindow, { viewer } = frame;
if (!viewer) {
  $("#error").textContent = "Neuroglancer did not start. It needs a browser with WebGL 2.";
  throw new Error("no viewer");
}
const layer = (name) => viewer.layerManager.getLayerByName(name);

let shown = {}; // what this tab shows, which each request names
let busy = false, seen = false;
let showAll = false, bare = false;

// The viewer.

function arrange({ name, shape, voxel_size, scale_bar, field }) {
  document.title = `${name}: volnet proofread`;
  const dimensions = Object.fromEntries([..."zyx"].map((axis, i) => [axis, [voxel_size[i], "nm"]]));
  // Neuroglancer would copy its state into the frame's address, which fails on a layer that is half made.
  viewer.state.changed.handlers.clear();
  viewer.state.reset();
  viewer.state.restoreState({
    dimensions,
    displayDimensions: [..."xyz"],
    position: shape.map((size) => size / 2),
    crossSectionScale: (2 * field) / Math.max(frame.innerWidth, frame.innerHeight),
    projectionScale: 2 * field,
    projectionOrientation: [-0.25, 0.25, 0.07, 0.93],
    layout: shape[0] === 1 ? "xy" : "4panel",
    crossSectionBackgroundColor: "#2a2f36",
    showAxisLines: false,
    showSlices: false,
    showScaleBar: scale_bar,
    showDefaultAnnotations: false,
    prefetch: false, // it would take each flight for a speed
    layers: [
      { name: "image", type: "image", source: source("image"), opacity: 1 },
      { name: "segments", type: "segmentation", segmentColors: COLOURS, hoverHighlight: false },
      { name: "points", type: "annotation", source: "local://annotations", shader: RINGS, pick: false },
    ],
  });
}

function tint() {
  const { displayState } = layer("segments").layer;
  const { visibleSegments } = displayState.segmentationGroupState.value;
  visibleSegments.add([1n, 2n]);
  visibleSegments.set(3n, showAll);
  displayState.selectedAlpha.value = bare ? 0 : OPACITY;
  displayState.notSelectedAlpha.value = bare || !showAll ? 0 : OTHERS_OPACITY;
}

function draw(fly) {
  const [colours, surfaces] = layer("segments").layer.dataSources;
  if (surfaces) surfaces.spec = specification("");
  colours.spec = specification(source(`colours/${shown.colouring}`));
  const points = shown.picks.map(({ point }) => point.map((at) => at + 0.5));
  if (fly && points.length) viewer.position.value = frame.Float32Array.from(points[0]);
  const rings = layer("points").layer.localAnnotations;
  rings.clear();
  rings.restoreState(points.map((point, id) => ({ type: "point", point, id: String(id) })));
  tint();
}

function sectionsAreLoaded() {
  viewer.chunkQueueManager.flushPendingChunkUpdates();
  const panels = [...viewer.display.panels].filter((panel) => panel.sliceView);
  return layer("segments").isReady() && panels.every((panel) => panel.sliceView.isReady());
}

async function waitUntilSeen(colouring) {
  const start = performance.now();
  while (!sectionsAreLoaded() && performance.now() - start < MOST_LOADING_MS) await sleep(10);
  if (colouring !== shown.colouring) return;
  // Only now, so that the sections do not wait for the meshes.
  layer("segments").layer.addDataSource(specification(source(`colours/${colouring}/surfaces`)));
  document.body.dataset.loaded = colouring;
  await sleep(LEAST_SEEN_MS - (performance.now() - start));
  if (colouring === shown.colouring) enable(true);
}

// The panel.

function enable(isSeen) {
  seen = isSeen;
  for (const id of ["same", "different", "skip", "check"]) $(`#${id}`).disabled = !seen;
}

function wording([first, second]) {
  if (!first) {
    const hint = "Double-click a segment to work on it, or write the labels with --out.";
    return { mode: "Done", question: "No question is left", hint };
  }
  if (!second) {
    return {
      mode: "Your pick",
      question: `Segment ${first.segment}`,
      hint: "Double-click another segment to join it, or this one again to part it. If it is right, check it.",
      check: first.checked ? "No longer checked" : "Mark as checked",
    };
  }
  const joined = first.segment === second.segment && first.segment !== 0;
  return {
    mode: shown.asked ? "Question" : "Your picks",
    question: "Are orange and blue one object?",
    hint: joined ? `Both are in segment ${first.segment}.` : `They are segments ${first.segment} and ${second.segment}.`,
    same: joined ? "Same: keep them joined" : "Same: join them",
    different: joined ? "Different: part them" : "Different: keep them apart",
    skip: shown.asked && "Skip: not sure",
  };
}

function fillPanel({ sides, result, progress, mended, contradictions }) {
  const words = wording(sides);
  for (const id of ["mode", "question", "hint"]) $(`#${id}`).textContent = words[id];
  for (const id of ["same", "different", "skip", "check"]) {
    $(`#${id}`).hidden = !words[id];
    $(`#${id} span`).textContent = words[id] || "";
  }
  [...$("#sides").children].forEach((item, i) => {
    const side = sides[i];
    item.hidden = !side;
    item.style.setProperty("--colour", COLOURS[i + 1]);
    if (side) item.textContent = `${count(side.voxels)} voxels${side.checked ? ", checked" : ""}`;
  });
  $("#result").textContent = result;
  $("#contradictions").hidden = !contradictions.length;
  $("#contradictions summary").textContent = `Contradictions: ${progress.contradictions}. The later answer counts.`;
  $("#contradictions ul").replaceChildren(...contradictions.reverse().map((text) => element("li", text)));
  const rows = {
    Answers: `${count(progress.answers)} given, ${count(progress.skipped)} skipped`,
    Changes: `${count(progress.joins)} joined, ${count(progress.cuts)} parted`,
    Checked: `${count(progress.checked)} of ${count(progress.segments)} (${(100 * progress.checked_share).toFixed(1)}% of voxels)`,
  };
  if (mended.length) rows.Lately = `${mended.filter(Boolean).length} of ${mended.length} questions found an error`;
  $("#progress").replaceChildren(...Object.entries(rows).flatMap(([key, text]) => [element("dt", key), element("dd", text)]));
}

// Requests.

async function post(action, more) {
  try {
    const body = JSON.stringify({ action, shown, ...more });
    return await (await fetch("project", { method: "POST", body, priority: "high" })).json();
  } catch {
    return { error: STOPPED };
  }
}

function show(state) {
  if (state.shown.asked !== shown.asked) showAll = !state.shown.asked;
  shown = state.shown;
  showAll ||= !shown.picks.length;
  fillPanel(state);
  draw(state.fly);
  enable(false);
  waitUntilSeen(shown.colouring);
}

// A key that comes while a request is under way is dropped: it would apply to what has not been shown yet.
async function act(action, more = {}) {
  if (busy || (!seen && ["same", "different", "skip", "check"].includes(action))) return;
  busy = true;
  const state = await post(action, more);
  busy = false;
  $("#error").textContent = state.error ?? "";
  if (state.shown) show(state);
  else $("#result").textContent = "";
}

async function poll() {
  for (let failed = false; ; await sleep(POLL_MS)) {
    if (busy || document.hidden) continue;
    const before = shown, state = await post(shown.colouring ? "poll" : "next");
    if (busy || shown !== before) continue;
    if (state.error || failed) $("#error").textContent = state.error ?? "";
    failed = Boolean(state.error);
    if (state.shown) show(state);
  }
}

// Keys and clicks. These come before Neuroglancer's own.

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select")) return;
  // On a keyboard without Latin letters, the key's place counts.
  const key = (/^[ -~]+$/.test(event.key) ? event.key : event.code.replace("Key", "")).toLowerCase();
  const down = event.type === "keydown";
  const button = [...document.querySelectorAll("button")].find((each) => each.dataset.key === key);
  if (!button && !["a", "t", "x", "n"].includes(key)) return; // x and n would clear the sides and add a layer
  event.stopPropagation();
  event.preventDefault();
  if (event.repeat) return;
  if (key === "t") bare = down;
  if (key === "a" && down) showAll = !showAll;
  if (button && down) act(button.id);
  tint();
}

function onDoubleClick(event) {
  const { mouseState } = viewer;
  if (!event.target.closest(".neuroglancer-rendered-data-panel")) return;
  event.stopPropagation();
  if (!mouseState.updateUnconditionally()) return;
  const onSurface = layer("segments").layer.renderLayers.includes(mouseState.pickedRenderLayer);
  const point = Array.from(mouseState.unsnappedPosition, Math.floor);
  act("pick", { point, colour: onSurface ? Number(mouseState.pickedValue) : 0 });
}

arrange(await (await fetch("project")).json());
for (const each of [window, frame]) {
  for (const type of ["keydown", "keyup"]) each.addEventListener(type, onKey, true);
}
frame.addEventListener("dblclick", onDoubleClick, true);
for (const button of document.querySelectorAll("button")) button.onclick = () => (button.blur(), act(button.id));
while (!layer("points").layer.localAnnotations) await sleep(10);
poll();
