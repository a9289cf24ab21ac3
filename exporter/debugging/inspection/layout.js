// Places boxes in layers, top to bottom. Each open module is laid out on its own, and is one box to its parent.
// A box has `ins` and `outs`: the operations whose results cross its border. Edges cross at ports.

const GAP_X = 16, GAP_Y = 24, PADDING = 14, HEADER = 26, WIRE = 2;

function layOut(box, measure) {
  Object.assign(box, measure(box), { inPorts: null, outPorts: null, edges: [] });
  if (!box.open) return;
  box.children.forEach((child) => layOut(child, measure));
  const { layers, links, entries, exits } = connect(box);
  arrange(layers);
  const items = layers.flat();
  const left = items.reduce((least, it) => Math.min(least, it.x - it.width / 2), Infinity);
  const right = items.reduce((most, it) => Math.max(most, it.x + it.width / 2), -Infinity);
  // The title sits beside the edges that enter, and the box is wide enough for both.
  const firstEntry = Math.min(...[...entries.values()].map((it) => it.x - left));
  const indent = PADDING + Math.max(0, box.width - firstEntry);
  box.width = Math.max(box.width + PADDING, indent + right - left + PADDING);
  let y = 0;
  layers.forEach((layer, depth) => {
    const height = Math.max(depth ? 0 : HEADER - GAP_Y / 2, ...layer.map((it) => it.box?.height ?? 0));
    for (const item of layer) {
      Object.assign(item, { x: item.x - left + indent, top: y, bottom: y + height });
      if (item.box) Object.assign(item.box, { x: item.x - item.width / 2, y });
    }
    y += height + (depth === layers.length - 2 && !exits.size ? PADDING : GAP_Y);
  });
  box.height = y - GAP_Y;
  box.edges = links.map(route);
  const ports = (wires) => new Map([...wires].map(([source, wire]) => [source, wire.x]));
  Object.assign(box, { inPorts: ports(entries), outPorts: ports(exits) });
}

// Gives each child a layer, and carries each long edge through the layers between as wires.
function connect(box) {
  const item = (child) => ({ box: child, width: child ? child.width : WIRE, layer: 0, x: 0, above: [], below: [] });
  const entries = new Map(box.ins.map((source) => [source, item(null)]));
  const makers = new Map(entries), children = box.children.map(item), readers = new Map();
  let deepest = 0;
  for (const child of children) {
    const floor = child.box.comesLast ? deepest : 0;
    child.layer = 1 + Math.max(floor, ...child.box.ins.map((source) => makers.get(source).layer));
    deepest = Math.max(deepest, child.layer);
    child.box.outs.forEach((source) => makers.set(source, child));
    child.box.ins.forEach((source) => readers.set(source, [...(readers.get(source) ?? []), child]));
  }
  const last = deepest + 1;
  // What reads nothing from outside itself, such as a mask, moves down to just above its first reader.
  const isFree = new Set();
  for (const child of children) {
    const isPinned = child.box.isInput && !child.box.isCotangent;
    if (!isPinned && child.box.ins.every((source) => isFree.has(makers.get(source)))) isFree.add(child);
  }
  for (const child of [...isFree].reverse().filter((it) => it.box.outs.length)) {
    const below = child.box.outs.flatMap((source) => readers.get(source) ?? []);
    child.layer = Math.min(last, ...below.map((it) => it.layer)) - 1;
  }
  const exits = new Map(box.outs.map((source) => [source, { ...item(null), layer: last }]));
  const layers = Array.from({ length: last + 1 }, () => []), links = [], trunks = new Map();
  for (const it of [...entries.values(), ...children, ...exits.values()]) layers[it.layer].push(it);
  const offset = (it, side, source) => (it.box?.[side] ? it.box[side].get(source) - it.width / 2 : 0);
  const link = (from, to, source) => {
    const [start, end] = [offset(from, "outPorts", source), offset(to, "inPorts", source)];
    if (to.above.some((it) => it.from === from && it.start === start && it.end === end)) return;
    const made = { from, to, start, end };
    for (const list of [links, from.below, to.above]) list.push(made);
  };
  const feed = (source, to) => {
    const maker = makers.get(source), key = maker.box && !maker.box.open ? maker : source;
    if (!trunks.has(key)) trunks.set(key, [maker]);
    const trunk = trunks.get(key);
    while (maker.layer + trunk.length < to.layer) {
      const wire = { ...item(null), layer: maker.layer + trunk.length };
      layers[wire.layer].push(wire);
      link(trunk.at(-1), wire, source);
      trunk.push(wire);
    }
    link(trunk[to.layer - maker.layer - 1], to, source);
  };
  children.forEach((child) => child.box.ins.forEach((source) => feed(source, child)));
  exits.forEach((exit, source) => feed(source, exit));
  return { layers, links, entries, exits };
}

// Sweeps down and up, moving each item towards its neighbours in the layer just placed.
function arrange(layers) {
  for (const downwards of [true, false, true, false, true]) {
    for (const layer of downwards ? layers : [...layers].reverse()) {
      for (const it of layer) {
        const pulls = downwards ? it.above.map((l) => l.from.x + l.start - l.end)
                                : it.below.map((l) => l.to.x + l.end - l.start);
        it.wish = pulls.length ? pulls.reduce((a, b) => a + b) / pulls.length : it.x;
      }
      spread(layer.sort((a, b) => a.wish - b.wish));
    }
  }
}

// The nearest positions that keep the order without overlap: neighbours that collide move as one block.
function spread(layer) {
  const blocks = [];
  let packed = 0;
  for (const it of layer) {
    it.packed = packed + it.width / 2;
    packed += it.width + GAP_X;
    const weight = it.box ? 30 : 1;  // Wires give way to boxes.
    let block = { items: [it], weight, sum: (it.wish - it.packed) * weight };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).weight > block.sum / block.weight) {
      const before = blocks.pop();
      before.items.push(...block.items);
      block = { items: before.items, weight: before.weight + block.weight, sum: before.sum + block.sum };
    }
    blocks.push(block);
  }
  for (const block of blocks) block.items.forEach((it) => (it.x = it.packed + block.sum / block.weight));
}

function route({ from, to, start, end }) {
  const [x1, x2, middle] = [from.x + start, to.x + end, (from.bottom + to.top) / 2];
  const y = from.top + (from.box?.height ?? 0), arrives = Boolean(to.box && !to.box.open);
  const tip = arrives ? "m-3,-5l3,5l3,-5" : "";
  return `M${x1},${y}V${from.bottom}C${x1},${middle} ${x2},${middle} ${x2},${to.top}${tip}`;
}
