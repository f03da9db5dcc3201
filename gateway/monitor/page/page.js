// Draws /overview. Names come from clients, so they only ever become text nodes.
"use strict";

const POLL_MS = 2000;
const HISTORY_MS = 120_000;
const SVG = "http://www.w3.org/2000/svg";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const samples = [];
let previous = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const bad = (text) => element("span", "bad", text);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const named = (asset, name) => (asset.account === "$G" ? name : `${asset.account}: ${name}`);
const title = (consumer) => named(consumer, `${consumer.stream_name} > ${consumer.name}`);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function fill(id, ...children) {
  const parent = document.getElementById(id);
  parent.replaceChildren(parent.firstElementChild, ...children);
}

// A heading that starts with # is over numbers.
function table(id, items, total, columns) {
  const entries = Object.entries(columns);
  const row = (tag, content) =>
    element("tr", "", ...entries.map(([heading, value]) => {
      const shown = content(heading, value);
      const parts = typeof shown === "number" ? [whole.format(shown)] : [shown].flat();
      return element(tag, heading.startsWith("#") ? "number" : "", ...parts);
    }));
  const rows = items.map((item) => row("td", (_, value) => value(item)));
  const head = row("th", (heading) => heading.replace("#", ""));
  const rest = total > items.length ? `and ${whole.format(total - items.length)} more` : "";
  const note = total ? rest : "None.";
  fill(id, rows.length ? element("table", "", head, ...rows) : "", note && element("p", "faint", note));
}

function chart(id, series) {
  const [width, height, left] = [520, 130, 44];
  const keys = Object.keys(series);
  const drawn = samples.filter((sample) => keys[0] in sample);
  const most = Math.max(2, ...drawn.flatMap((sample) => keys.map((key) => sample[key])));
  const step = 10 ** Math.floor(Math.log10(most));
  const top = Math.ceil(most / step / 2) * step * 2;
  const x = (ms) => width - ((previous.time_ms - ms) / HISTORY_MS) * (width - left);
  const y = (value) => height - (value / top) * (height - 10);
  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, short.format(value)),
  ]);
  const lines = keys.map((key, index) => shape("polyline", {
    class: `series-${index}`,
    points: drawn.map((sample) => `${x(sample.ms)},${y(sample[key])}`).join(" "),
  }));
  const times = [
    shape("text", { x: left, y: height + 16 }, "2 minutes ago"),
    shape("text", { x: width, y: height + 16, "text-anchor": "end" }, "now"),
  ];
  const latest = (key) => (drawn.length ? whole.format(drawn.at(-1)[key]) : "…");
  const legend = keys.map((key, index) => element("span", `series-${index}`, `${series[key]} ${latest(key)}`));
  const viewBox = `0 0 ${width} ${height + 20}`;
  fill(id, element("div", "legend", ...legend), shape("svg", { viewBox }, ...grid, ...lines, ...times));
}

// Only gateways that are in both overviews count, so a restart makes no spike.
function record(now) {
  const gateways = (overview) => Object.assign({}, ...overview.nodes.map((node) => node.gateways));
  const sample = {
    ms: now.time_ms,
    waiting: sum(now.consumers, (each) => each.num_pending),
    unacked: sum(now.consumers, (each) => each.num_ack_pending),
  };
  if (previous && now.time_ms > previous.time_ms) {
    const [before, after] = [gateways(previous), gateways(now)];
    const ids = Object.keys(after).filter((id) => id in before);
    for (const key of ["in_msgs", "out_msgs"]) {
      sample[key] = (sum(ids, (id) => after[id][key] - before[id][key]) * 1000) / (now.time_ms - previous.time_ms);
    }
  }
  samples.push(sample);
  while (samples[0].ms < now.time_ms - HISTORY_MS) samples.shift();
  previous = now;
}

function replicas(group) {
  return group.replicas.flatMap((peer, index) => {
    const trouble = peer.problem || (peer.running ? "" : "down");
    const text = peer.lag > 1 ? `${peer.node} (${whole.format(peer.lag)} behind)` : peer.node;
    return [index ? ", " : "", trouble ? bad(`${peer.node} (${trouble})`) : text];
  });
}

function draw(now) {
  const up = now.nodes.filter((node) => node.up).length;
  const nodes = `${up} of ${now.nodes.length} nodes are up`;
  document.getElementById("summary").replaceChildren(
    up < now.nodes.length ? bad(nodes) : nodes,
    "; ",
    now.meta_leader ? `meta is led by ${now.meta_leader}` : bad("meta has no leader"),
  );
  chart("throughput", { in_msgs: "From clients", out_msgs: "To clients" });
  chart("backlog", { waiting: "Not yet delivered", unacked: "Not yet acknowledged" });
  table("nodes", now.nodes, now.nodes.length, {
    Node: (node) => node.name,
    State: (node) => [
      node.up ? (node.ready ? "up" : "starting") : bad("down"),
      node.state && node.state !== "active" ? `, ${node.state}` : "",
    ],
    Address: (node) => node.url,
    Tags: (node) => node.tags.join(", "),
    "#Connections": (node) => sum(Object.values(node.gateways), (each) => each.connections),
    "#Replicas": (node) => node.replicas,
    "#Leading": (node) => node.leading,
  });
  document.getElementById("moves").hidden = !now.moves.length;
  table("moves", now.moves, now.moves.length, {
    What: (move) => move.asset,
    From: (move) => move.off.join(", "),
    To: (move) => move.onto.join(", "),
    Status: (move) => (move.blocked ? bad(move.status) : move.status),
  });
  table("streams", now.streams, now.stream_count, {
    Stream: (stream) => named(stream, stream.name),
    Leader: (stream) => stream.leader || bad("none"),
    Replicas: replicas,
    "#Messages": (stream) => stream.state?.messages ?? "",
    "#Size": (stream) => (stream.state ? size(stream.state.bytes) : ""),
    "#Consumers": (stream) => stream.state?.consumer_count ?? stream.consumers,
  });
  table("consumers", now.consumers, now.consumer_count, {
    Consumer: title,
    Filter: ({ config }) => config.filter_subject || (config.filter_subjects ?? []).join(", "),
    Leader: (each) => each.leader,
    State: ({ jetray, paused }) => {
      const problem = jetray?.dead_letter_error || (jetray?.output_error && `outputs for ${jetray.output_error}`);
      return problem ? bad(problem) : paused ? "paused" : "";
    },
    "#Backlog": (each) => each.num_pending,
    "#Unacknowledged": (each) => each.num_ack_pending,
    "#Redelivered": (each) => each.num_redelivered,
    "#Pulls": (each) => each.num_waiting,
  });
  drawGroups(now.groups);
}

function drawGroups(groups) {
  document.getElementById("groups").hidden = !groups.length;
  table("groups", groups, groups.length, {
    Group: title,
    "Members, with their leases": ({ members, member_count }) => [
      members.map((member) => `${member.name} (${member.leases})`).join(", "),
      member_count > members.length ? ` and ${member_count - members.length} more` : "",
    ],
    "#Ready keys": (group) => group.ready_keys,
    "#Leased": (group) => group.leased_keys,
    "#Delayed": (group) => group.delayed_keys,
    "#Parked": (group) => group.parked_keys,
    "#Values": (group) => group.values,
    "#Outputs waiting": (group) => group.outputs,
  });
  const stuck = groups.flatMap((group) => group.stuck.map((key) => ({ group, ...key })));
  document.getElementById("stuck").hidden = !stuck.length;
  table("stuck", stuck, sum(groups, (group) => group.delayed_keys + group.parked_keys), {
    Group: (key) => title(key.group),
    Key: (key) => key.key,
    State: (key) => (key.state === "delayed" ? key.state : bad(key.state.replace("_", " "))),
    Why: (key) => [key.why, key.error].filter(Boolean).join("; "),
    "#Messages": (key) => key.depth,
    "#Deliveries": (key) => key.deliveries ?? 0,
  });
}

async function poll() {
  try {
    const response = await fetch("overview");
    if (!response.ok) throw new Error(`${response.status} ${response.statusText}`);
    record(await response.json());
    draw(previous);
  } catch (error) {
    document.getElementById("summary").replaceChildren(bad(`This node does not answer: ${error.message}`));
  }
  setTimeout(poll, POLL_MS);
}

poll();
