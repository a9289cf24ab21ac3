// Builds the tree of modules from DATA, draws it, and answers clicks.

const GRAPH = DATA.graph, TOTALS = GRAPH.totals, CHARACTER = 7.3, LINE = 15, LONGEST_LABEL = 44;
const find = (selector) => document.querySelector(selector);
const fusionOf = new Map(GRAPH.fusions.flatMap((group) => group.nodes.map((name) => [name, group])));

function scaled(count, units) {
  let power = 0;
  for (; count >= 999.5 && power < units.length - 1; power++) count /= 1000;
  return `${Number(count.toPrecision(3))} ${units[power]}`;
}
const bytes = (count) => scaled(count, ["B", "kB", "MB", "GB", "TB"]);
const flops = (count) => scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);

// The operations to draw. Broadcasts, and views of weights and constants, are left out.
function operations() {
  const drawn = [], makers = new Map(), labels = new Map();
  const add = (node, more) => {
    const box = { node, sources: [], results: [], readers: [], ...more };
    drawn.push(box);
    return box;
  };
  for (const input of GRAPH.inputs) {
    labels.set(input.value, `${input.name}: ${input.type}`);
    if (input.role === "input" || input.role === "cotangent") {
      const node = { name: input.value, operator: input.name, type: input.type, module: "", flops: 0 };
      makers.set(input.value, add(node, { isInput: true, isCotangent: input.role === "cotangent" }));
    }
  }
  for (const node of GRAPH.nodes) {
    const sources = [...new Set(node.inputs.map((name) => makers.get(name)).filter(Boolean))];
    if (node.operator === "constant" || node.operator === "broadcast" || (node.view && !sources.length)) {
      makers.set(node.name, sources[0]);
      labels.set(node.name, labels.get(node.inputs[0]) ?? `a constant: ${node.type}`);
      continue;
    }
    // A gradient reads values from all over the forward pass, and lines to them would hide everything else.
    const isSaved = (source) => node.backward && !source.node.backward && !source.isCotangent;
    const box = add(node, { sources: sources.filter((source) => !isSaved(source)) });
    box.operands = node.inputs.map((name) => labels.get(name));
    box.sources.forEach((source) => source.readers.push(box));
    for (const name of node.outputs) {
      makers.set(name, box);
      labels.set(name, `${name} ${node.operator}: ${node.type}`);
    }
  }
  GRAPH.outputs.forEach((output) => makers.get(output.value)?.results.push(output.name));
  drawn.forEach((box, at) => Object.assign(box, { first: at, last: at, flops: box.node.flops }));
  return drawn;
}

// One box for each unbroken run of a module's operations, so a module that is called twice appears twice.
function moduleTree(drawn) {
  const root = { label: "", children: [] }, stack = [root];
  for (const box of drawn) {
    const path = [...(box.node.backward ? ["(backward)"] : []), ...(box.node.module ? box.node.module.split(".") : [])];
    let depth = 1;
    while (depth < stack.length && stack[depth].label === path[depth - 1]) depth++;
    for (stack.length = depth; depth <= path.length; depth++) {
      stack.push({ label: path[depth - 1], path: path.slice(0, depth).join("."), children: [] });
      stack.at(-1).comesLast = depth === 1 && box.node.backward;
      stack.at(-2).children.push(stack.at(-1));
    }
    stack.at(-1).children.push(box);
  }
  return finish(root, drawn);
}

function finish(box, drawn) {
  if (box.children) {
    box.children = box.children.map((child) => finish(child, drawn));
    if (box.children.length === 1 && box.label) {
      const [only] = box.children;
      return Object.assign(only, { label: [box.label, only.label].filter(Boolean).join("."), comesLast: box.comesLast });
    }
    box.children.forEach((child) => (child.parent = box));
    Object.assign(box, { first: box.children[0]?.first ?? 0, last: box.children.at(-1)?.last ?? -1 });
  }
  box.members = drawn.slice(box.first, box.last + 1);
  box.flops = box.members.reduce((sum, it) => sum + it.node.flops, 0);
  box.ins = [...new Set(box.members.flatMap((it) => it.sources))].filter((it) => it.first < box.first);
  box.outs = box.members.filter((it) => it.readers.some((reader) => reader.first > box.last));
  return box;
}

const DRAWN = operations(), ROOT = moduleTree(DRAWN);
const MOST_FLOPS = DRAWN.reduce((most, it) => Math.max(most, it.flops), 1);
const modules = (box) => (box.children ? [box, ...box.children.flatMap(modules)] : []);
let chosen = null, zoom = 1;

function captions(box) {
  if (box.open) return [["title", box.label]];
  const results = box.members.flatMap((it) => it.results);
  const gives = results.length ? [["result", `→ ${results.length > 1 ? `${results.length} results` : results[0]}`]] : [];
  if (box.children) {
    const summary = `${box.members.length} operations, ${flops(box.flops)}`;
    return [["title", `▸ ${box.label}`], ["minor", summary], ["minor", (box.outs.at(-1) ?? box.members.at(-1)).node.type], ...gives];
  }
  const title = box.label ? `${box.label}: ${box.node.operator}` : box.node.operator;
  return [["title", title], ["minor", box.node.type], ...gives];
}

function measure(box) {
  const cut = (text) => (text.length > LONGEST_LABEL ? `${text.slice(0, 20)}…${text.slice(21 - LONGEST_LABEL)}` : text);
  const lines = captions(box).map(([kind, text]) => [kind, cut(text)]);
  const width = Math.max(...lines.map(([, text]) => text.length)) * CHARACTER;
  return { lines, width: width + (box.open ? 4 : 20), height: lines.length * LINE + 10 };
}

function svg(parent, tag, attributes) {
  const element = parent.appendChild(document.createElementNS(find("#memory").namespaceURI, tag));
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  return element;
}

function drawBox(parent, box) {
  const kind = box.children ? (box.open ? "open" : "closed") : box.isInput ? "input" : box.node.view ? "view" : "operation";
  const marks = [kind, box === chosen && "chosen", box.node && fusionOf.has(box.node.name) && "fused"];
  const group = svg(parent, "g", { class: marks.filter(Boolean).join(" "), transform: `translate(${box.x},${box.y})` });
  if (box !== ROOT) {
    const heat = Math.sqrt(box.flops / (box.children ? TOTALS.flops || 1 : MOST_FLOPS));
    const fill = `hsl(28 100% ${100 - 30 * heat}%)`;
    box.element = svg(group, "rect", { width: box.width, height: box.height, rx: 6, fill, tabindex: 0 });
    box.element.onclick = () => choose(box, true);
    box.element.onkeydown = (event) => event.key === "Enter" && choose(box, true);
    box.lines.forEach(([style, text], at) => {
      const place = box.open ? { x: 8 } : { x: box.width / 2, "text-anchor": "middle" };
      svg(group, "text", { class: style, y: 17 + at * LINE, ...place }).textContent = text;
    });
  }
  if (!box.open) return;
  svg(group, "path", { class: "edge", d: box.edges.join(""), "pointer-events": "none" });
  box.children.forEach((child) => drawBox(group, child));
}

function draw() {
  Object.assign(ROOT, { open: ROOT.children.length > 0, x: 0, y: 0 });
  find("main").replaceChildren();
  if (!ROOT.open) return;
  layOut(ROOT, measure);
  const size = { width: ROOT.width * zoom, height: ROOT.height * zoom, viewBox: `0 0 ${ROOT.width} ${ROOT.height}` };
  drawBox(svg(find("main"), "svg", size), ROOT);
}

function section(parent, title, facts) {
  const add = (into, tag, text) => Object.assign(into.appendChild(document.createElement(tag)), { textContent: text });
  add(parent, "h2", title);
  const list = add(parent, "dl", "");
  for (const [name, text] of Object.entries(facts).filter(([, text]) => text)) {
    add(list, "dt", name);
    add(list, "dd", text);
  }
}

function describe(box) {
  const panel = find("#details"), node = box.node;
  const total = (key) => box.members.reduce((sum, it) => sum + (it.node[key] ?? 0), 0);
  panel.replaceChildren();
  section(panel, node ? `${node.name} ${node.operator}` : box.path, {
    type: node?.type, module: node?.module, aten: node?.aten, source: node?.source,
    operands: box.operands?.join("\n"), results: box.results?.join("\n"),
    work: box.flops && `${flops(box.flops)} (${((100 * box.flops) / TOTALS.flops).toFixed(1)}%)`,
    "weights read": total("weight_bytes") && bytes(total("weight_bytes")),
    activations: total("activation_bytes") && bytes(total("activation_bytes")),
    "live here": node?.live_bytes && bytes(node.live_bytes),
  });
  const group = fusionOf.get(node?.name);
  if (!group) return;
  const traffic = `${bytes(group.bytes_fused)} instead of ${bytes(group.bytes_apart)}`;
  section(panel, "Its fusion group", { nodes: group.nodes.join(" "), loop: group.formula.join("\n"), traffic });
}

// A clicked box stays where it is on the screen. One that was searched for is brought into view.
function choose(box, clicked) {
  const before = clicked && box.element.getBoundingClientRect();
  chosen = box;
  if (clicked && box.children) box.open = !box.open;
  for (let outer = box.parent; outer; outer = outer.parent) outer.open = true;
  draw();
  describe(box);
  if (!clicked) return box.element.scrollIntoView({ block: box.open ? "start" : "center", inline: "center" });
  const after = box.element.getBoundingClientRect();
  find("main").scrollBy(after.left - before.left, after.top - before.top);
  box.element.focus({ preventScroll: true });
}

function search(text) {
  const boxes = [...modules(ROOT).slice(1), ...DRAWN];
  const names = (box) => (box.children ? [box.path] : [box.node.name, box.node.module, box.node.operator]);
  const exact = boxes.filter((box) => names(box).includes(text));
  const found = exact.length ? exact : boxes.filter((box) => names(box).some((name) => name.includes(text)));
  find("#details").replaceChildren();
  if (found.length) choose(found[(found.indexOf(chosen) + 1) % found.length], false);
  else section(find("#details"), `Nothing is called ${text}`, {});
}

// At first, modules are open down to a list of repeated blocks, of which only the first is.
function openAtFirst() {
  let shown = ROOT.children.length;
  for (const queue = [...ROOT.children]; queue.length; ) {
    const box = queue.shift();
    if (!box.children || shown + box.children.length > 45) continue;
    if (DRAWN.length > 45 && (/^[1-9]\d*(\.|$)/.test(box.label) || box.flops < TOTALS.flops / 100)) continue;
    box.open = true;
    shown += box.children.length;
    queue.push(...box.children);
  }
}

function showOverview() {
  document.title = find("h1").textContent = DATA.title;
  find("#totals").textContent = [DATA.kind, flops(TOTALS.flops), `${bytes(TOTALS.weight_bytes)} of weights`,
    `${bytes(TOTALS.peak_bytes)} at the peak`, ...Object.entries(DATA.sizes).map((it) => it.join(" = "))].join(" · ");
  const steps = GRAPH.nodes.map((node, at) => `V${1 - node.live_bytes / (TOTALS.peak_activation_bytes || 1)}H${(at + 1) / GRAPH.nodes.length}`);
  find("#memory path").setAttribute("d", `M0,1${steps.join("")}V1Z`);
  const table = (title, rows) => rows.length && section(find("#overview"), title, Object.fromEntries(rows));
  table("Memory", [["peak activations", `${bytes(TOTALS.peak_activation_bytes)} at ${TOTALS.peak_at}`],
    ["all activations", bytes(TOTALS.activation_bytes)], ["fusion saves", `${bytes(TOTALS.fusion_bytes_saved)} of traffic`]]);
  table("Targets", DATA.targets.map((it) => [it.target, it.accepts ? "yes" : `no: ${it.message}`]));
  const busiest = GRAPH.operators.filter((it) => it.flops).slice(0, 8);
  table("Most work", busiest.map((it) => [`${it.nodes} × ${it.operator}`, flops(it.flops)]));
}

const redrawing = (change) => () => {
  change();
  draw();
};
find("#open-all").onclick = redrawing(() => modules(ROOT).forEach((box) => (box.open = true)));
find("#close-all").onclick = redrawing(() => modules(ROOT).forEach((box) => (box.open = false)));
find("#zoom-in").onclick = redrawing(() => (zoom *= 1.25));
find("#zoom-out").onclick = redrawing(() => (zoom /= 1.25));
find("#find").onkeydown = (event) => event.key === "Enter" && search(event.target.value.trim());
find("#memory").onclick = (event) => {
  const area = find("#memory").getBoundingClientRect();
  const at = Math.floor(((event.clientX - area.left) / area.width) * GRAPH.nodes.length);
  const later = new Set(GRAPH.nodes.slice(at)), box = DRAWN.find((it) => later.has(it.node));
  if (box) choose(box, false);
};
showOverview();
openAtFirst();
draw();
zoom = Math.max(0.6, Math.min(1, (find("main").clientWidth - 20) / (ROOT.width ?? 1)));
draw();
if (location.hash) search(decodeURIComponent(location.hash.slice(1)));
