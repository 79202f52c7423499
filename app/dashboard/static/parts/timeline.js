// Four charts and a ribbon on one time axis. The legends double as the cursor's readout.
import { h, patch } from "../lib/dom.js";
import { decimal, duration, latency, moment, percent, sentence } from "../lib/format.js";
import { notice } from "../lib/widgets.js";
import { MARGIN, clockTime, color, loadPlotly, plot } from "./plot.js";

const latencyPanel = (name, title) => ({
  title,
  unit: "ms",
  scale: 1000,
  format: latency,
  sparse: true,
  lines: [{ name, label: "Chat", tone: "chat", shape: "points" }],
});
const PANELS = [
  latencyPanel("ttft", "Time to first token"),
  latencyPanel("tpot", "Time per output token"),
  {
    title: "Open at the engine",
    unit: "sequences",
    lines: [
      { name: "open", label: "Batch", tone: "batch", shape: "area" },
      { name: "chats", label: "Chat", tone: "chat", shape: "area" },
    ],
  },
  {
    title: "Batch throughput",
    unit: "tokens/s",
    lines: [
      { name: "generated", label: "Output", tone: "batch", shape: "area" },
      { name: "read", label: "Input", tone: "muted", shape: "thin" },
    ],
  },
];
export const KINDS = {
  working: { tone: "batch", label: "Working" },
  back_off: { tone: "warn", label: "Backing off" },
  held: { tone: "held", label: "Held" },
  trouble: { tone: "bad", label: "Trouble" },
  idle: { tone: "line", label: "Idle" },
};
// A line is drawn across the pause between two chats, or two watchers, but not across an absence.
const BRIDGED_SECONDS = 6;
// Beyond this a point holds many back-offs, and only the ribbon can show their share.
const SHADED_WIDTH = 15;

export class Timeline {
  #data;
  #cursor = null;
  #ready = false;
  #panels = PANELS.map((panel) => ({ ...panel, head: h("div.panel-head"), chart: h("div.chart") }));
  #ribbon = { head: h("div.panel-head"), chart: h("div.chart.ribbon") };
  #marks = h("div.marks", { style: `left:${MARGIN.l}px;right:${MARGIN.r}px` });

  constructor(signal) {
    const all = [...this.#panels, this.#ribbon];
    this.element = h(
      "div.timeline",
      {
        tabindex: 0,
        role: "group",
        "aria-label": "Charts. The left and right arrow keys move through time.",
        onpointermove: (event) => this.#point(event),
        onpointerdown: (event) => this.#point(event),
        onpointerleave: () => this.#move(null),
        onblur: () => this.#move(null),
        onkeydown: (event) => this.#press(event),
      },
      all.map(({ head, chart }) => [head, chart]),
      this.#marks,
    );
    for (const event of ["resize", "themechange"]) {
      window.addEventListener(event, () => this.#plot(), { signal });
    }
    loadPlotly().then(
      () => {
        this.#ready = true;
        this.#plot();
      },
      () => this.element.prepend(notice("bad", "The charts did not load. Reload the page.")),
    );
  }

  show(data) {
    const length = data.series.open.length;
    const times = Array.from({ length }, (_, index) => data.start + (index + 0.5) * data.width);
    const reasons = data.impact.reasons
      .filter(({ code }) => code in data.shares)
      .map((reason) => ({ ...reason, shares: data.shares[reason.code] }));
    this.#data = { ...data, reasons, times, end: data.start + length * data.width };
    this.#plot();
    this.#move(this.#cursor);
  }

  #plot() {
    if (!this.#ready || !this.#data || !this.element.clientWidth) return;
    const { start, end, width, times, series, episodes, reasons } = this.#data;
    const range = [start, end];
    const shapes = width > SHADED_WIDTH ? [] : episodes.map(shade);
    for (const { chart, lines, scale = 1, sparse } of this.#panels) {
      const traces = lines.map((line) => trace(line, this.#data, scale));
      const values = lines.flatMap((line) => series[line.name]).filter(Boolean);
      const top = 1.1 * scale * Math.max(0, ...values);
      // From zero, chat and its bound would lie on top of each other.
      const bottom = sparse && top ? 0.75 * scale * Math.min(...values) : 0;
      const yaxis = { range: [bottom, top || 1], showticklabels: top > 0, showgrid: top > 0 };
      chart.dataset.empty = top ? "" : sparse ? "No chat was timed" : "Nothing in this time";
      plot(chart, sparse ? traces.reverse() : traces, { range, shapes, yaxis });
    }
    const bands = Object.entries(KINDS).map(([kind, { tone }]) => {
      const own = reasons.filter((reason) => reason.kind === kind);
      const y = times.map((_, index) => own.reduce((sum, one) => sum + one.shares[index], 0));
      const x = [...times.map((time) => time - width / 2), end].map(clockTime);
      const look = { mode: "none", line: { shape: "hv" }, fillcolor: color(tone, 0.85) };
      return { x, y: [...y, y.at(-1)], stackgroup: "time", ...look };
    });
    const yaxis = { range: [0, 1], visible: false };
    plot(this.#ribbon.chart, bands, { range, yaxis, timeLabels: true });
  }

  #point(event) {
    const { left, width } = this.#marks.getBoundingClientRect();
    const share = (event.clientX - left) / width;
    const { start, end } = this.#data;
    this.#move(share < 0 || share >= 1 ? null : start + share * (end - start));
  }

  #press(event) {
    const { start, end, width } = this.#data;
    const [here, step] = [this.#cursor ?? end, width * (event.shiftKey ? 10 : 1)];
    const to = { ArrowLeft: here - step, ArrowRight: here + step, Home: start, End: end };
    if (event.key === "Escape") this.#move(null);
    if (!(event.key in to) || event.altKey) return;
    event.preventDefault();
    this.#move(to[event.key]);
  }

  #move(time) {
    if (!this.#data) return;
    const { start, end, width, times, changes } = this.#data;
    this.#cursor = time === null ? null : Math.min(Math.max(time, start), end - width);
    const index = time === null ? null : Math.floor((this.#cursor - start) / width);
    for (const panel of this.#panels) patch(panel.head, legend(panel, this.#data, index));
    patch(this.#ribbon.head, ribbonLegend(this.#data, index));
    const place = (at) => `left:${(100 * (at - start)) / (end - start)}%`;
    patch(
      this.#marks,
      changes.map(({ applied_at: at, version }) =>
        h("div.change", { style: place(at) }, h("b", `v${version}`)),
      ),
      index !== null && h("div.cursor", { style: place(times[index]) }),
    );
  }
}

function trace({ name, tone, shape }, { series, times, width }, scale) {
  const [x, y] = [[], []];
  let last = Infinity;
  series[name].forEach((value, index) => {
    if (value === null) return;
    if (times[index] - last > Math.max(BRIDGED_SECONDS, width)) {
      // An area has to come down to the axis on both sides of a gap.
      x.push(x.at(-1), clockTime(times[index]));
      y.push(...Array(2).fill(shape === "area" ? 0 : null));
    }
    x.push(clockTime((last = times[index])));
    y.push(value * scale);
  });
  const line = {
    color: color(tone),
    width: 1.25,
  };
  if (shape === "area") {
    return {
      x,
      y,
      mode: "lines",
      line: { ...line, width: 1.5 },
      fill: "tozeroy",
      fillcolor: color(tone, 0.18),
    };
  }
  if (shape !== "points") return { x, y, mode: "lines", line };
  const marker = { size: x.length > 120 ? 2.5 : 4.5 };
  return { x, y, mode: "lines+markers", marker, line: { ...line, width: 1.75 } };
}

function shade({ kind, start, end }) {
  const place = { yref: "paper", x0: clockTime(start), x1: clockTime(end), y0: 0, y1: 1 };
  const look = { layer: "below", line: { width: 0 }, fillcolor: color(KINDS[kind].tone, 0.11) };
  return { type: "rect", ...place, ...look };
}

function legend({ title, unit, lines, format = decimal }, { series }, index) {
  const entry = ({ name, label, tone, shape }) => {
    const value = index !== null && h("b", format(series[name][index]));
    return h("span", h("i.swatch", { class: `${tone} ${shape}` }), label, value);
  };
  return [h("h3", title, h("small", unit)), h("div.legend", lines.map(entry))];
}

function ribbonLegend({ reasons, times, width }, index) {
  const entry = (kind, ...text) => h("span", h("i.swatch", { class: KINDS[kind].tone }), text);
  if (index === null) {
    const kinds = Object.keys(KINDS).filter((kind) => reasons.some((one) => one.kind === kind));
    const entries = kinds.map((kind) => entry(kind, KINDS[kind].label));
    return [h("h3", "Governor"), h("div.legend", entries)];
  }
  const [main] = reasons.toSorted((a, b) => b.shares[index] - a.shares[index]);
  const share = main?.shares[index];
  const said = share
    ? entry(main.kind, sentence(main.message), share < 1 && h("b", percent(share)))
    : "Not watched";
  const when = moment(times[index] - width / 2);
  return [h("h3", when, width > 1 && h("small", duration(width))), h("div.legend.one", said)];
}
