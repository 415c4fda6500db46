// Draws each figure.chart from its data, so that it can be read, zoomed and switched between time and steps.
(() => {
  "use strict";
  const MARGIN = { left: 52, right: 14, top: 16, bottom: 22 };
  const PICK_COLOUR = "#e5499a";
  const BREAK_DISTANCES = 6; // Points this many usual distances apart are not joined.
  const FEW_POINTS = 40;
  const LEAST_DRAG_PX = 6;
  const TIME_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

  // By axis, for all charts that have it.
  const zooms = {};
  let extents = {};
  let cursor = null;
  let timelines = [];
  let charts = [];

  const byId = (id) => document.getElementById(id);
  const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
  const exact = (value) => value.toLocaleString("en", Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
  const brief = (value) => {
    const notation = Math.abs(value) >= 1e4 ? "compact" : value && Math.abs(value) < 1e-3 ? "scientific" : "standard";
    return value.toLocaleString("en", { notation, maximumSignificantDigits: 5 });
  };

  function bytes(exponent) {
    const power = clamp(Math.floor(exponent / 10), 0, 4);
    return `${exact(2 ** (exponent - 10 * power))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  function duration(seconds) {
    if (seconds < 60) return `${exact(seconds)} s`;
    const whole = Math.round(seconds);
    const parts = [[Math.floor(whole / 3600), "h"], [Math.floor(whole / 60) % 60, "min"], [whole % 60, "s"]];
    return parts.filter(([count]) => count).map((part) => part.join(" ")).join(" ");
  }

  function positionName(axis, at) {
    if (axis === "seconds") return `at ${duration(at)}`;
    return axis === "bytes" ? bytes(at) : `step ${exact(Math.round(at))}`;
  }

  // From seconds to steps or back, or null outside the training. A step that was done twice has its later time.
  function convert(timeline, from, to, at) {
    if (from === to) return at;
    if (![from, to].every((axis) => axis === "seconds" || axis === "steps")) return null;
    const [given, wanted] = from === "seconds" ? [0, 1] : [1, 0];
    for (const stretch of timeline.steps_at.toReversed()) {
      const next = stretch.findIndex((point) => point[given] >= at);
      if (next < 0 || (next === 0 && stretch[0][given] > at)) continue;
      const [a, b] = [stretch[Math.max(next - 1, 0)], stretch[next]];
      return a[wanted] + (b[wanted] - a[wanted]) * ((at - a[given]) / (b[given] - a[given]) || 0);
    }
    return null;
  }

  // The stretch of training that is nearest to a time, and the nearest time in it.
  function inTraining({ steps_at }, at) {
    const places = steps_at.map((stretch, index) => ({ index, at: clamp(at, stretch[0][0], stretch.at(-1)[0]) }));
    return places.reduce((best, place) => (Math.abs(place.at - at) < Math.abs(best.at - at) ? place : best), places[0]) ?? { at };
  }

  // What comes with the steps belongs to one, also if it was printed a moment after the last.
  function moved(points, timeline, from, to, isOfSteps) {
    const place = (at) => convert(timeline, from, to, isOfSteps && from === "seconds" && to !== from ? inTraining(timeline, at).at : at);
    return points.map(([at, ...values]) => [place(at), ...values]).filter(([at]) => at !== null);
  }

  // A chart takes the chosen axis if all its lines can, and otherwise one that they share.
  function prepare(figure) {
    const chart = JSON.parse(figure.dataset.chart);
    const fits = (line, axis) => line.axis === axis || (timelines[line.timeline].steps_at.length > 0 && ["seconds", "steps"].includes(line.axis));
    const axis = [byId("axis")?.value ?? "seconds", "steps"].find((one) => chart.lines.every((line) => fits(line, one))) ?? chart.lines[0].axis;
    const lines = chart.lines.map((line) => ({ ...line, points: moved(line.points, timelines[line.timeline], line.axis, axis, chart.is_of_steps) }));
    for (const picker of document.querySelectorAll(".picker")) {
      const points = chart.picks[picker.value]?.map(([at, value]) => [at, value, value, value]);
      const name = picker.selectedOptions[0]?.text;
      if (points) lines.push({ name, colour: PICK_COLOUR, isPick: true, points: moved(points, timelines[0], lines[0].axis, axis) });
    }
    for (const line of lines) {
      const distances = line.points.slice(1).map((point, index) => Math.abs(point[0] - line.points[index][0])).sort((a, b) => a - b);
      line.reach = BREAK_DISTANCES * (distances[distances.length >> 1] || Infinity);
    }
    return { ...chart, axis, lines, plot: figure.querySelector(".plot"), readout: figure.querySelector(".readout") };
  }

  function extent(axis) {
    const positions = charts.filter((chart) => chart.axis === axis).flatMap((chart) => chart.lines.flatMap((line) => line.points.map(([at]) => at)));
    if (axis === "seconds") positions.push(0, ...timelines.map((timeline) => timeline.duration_s ?? 0));
    const [from, to] = [positions.reduce((a, b) => Math.min(a, b), Infinity), positions.reduce((a, b) => Math.max(a, b), -Infinity)];
    const room = axis === "runs" || from === to ? 0.5 : 0;
    return positions.length ? [from - room, to + room] : [0, 1];
  }

  const span = (axis) => zooms[axis] ?? extents[axis];

  function ticks([from, to], count, leastStride = 0) {
    const rough = Math.max((to - from) / count, leastStride);
    const power = 10 ** Math.floor(Math.log10(rough));
    const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.999 * rough);
    const first = Math.ceil(from / stride);
    return Array.from({ length: clamp(Math.floor(to / stride) - first + 1, 0, 30) }, (_, index) => (first + index) * stride);
  }

  function axisTicks({ axis, lines }, count) {
    const [from, to] = span(axis);
    if (axis === "seconds") {
      const [unit, name] = TIME_UNITS.find(([seconds]) => to - from >= 4 * seconds) ?? TIME_UNITS.at(-1);
      return ticks([from / unit, to / unit], count).map((at) => [at * unit, `${brief(at)} ${name}`]);
    }
    const name = { bytes, runs: (at) => lines[0].links[at - 1]?.tick ?? "" }[axis] ?? ((at) => `step ${brief(at)}`);
    return ticks([from, to], count, 1).map((at) => [at, name(at)]);
  }

  function add(parent, name, attributes, text = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", name);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  function valueRange(chart) {
    const [from, to] = span(chart.axis);
    const isShown = (_, index, all) => (all[index + 1] ?? all[index])[0] >= from && (all[index - 1] ?? all[index])[0] <= to;
    const points = chart.lines.flatMap((line) => line.points.filter(isShown));
    if (!points.length) return [0, 1];
    const [least, most] = [Math.min(...points.map((point) => point[1])), Math.max(...points.map((point) => point[3]))];
    if (chart.from_zero) return [Math.min(least, 0), most > 0 ? 1.05 * most : 1];
    const room = Math.max(0.08 * (most - least), 0.02 * Math.abs(most)) || 1;
    return [least - room, most + room];
  }

  function drawLine(area, line, { axis, is_of_steps, scale: { x, y } }) {
    const stretchOf = (at) => (axis === "seconds" ? inTraining(timelines[line.timeline ?? 0], at).index : 0);
    const stretches = [];
    line.points.forEach((point, index) => {
      const distance = point[0] - line.points[index - 1]?.[0];
      const isJoined = is_of_steps ? stretchOf(point[0] - distance) === stretchOf(point[0]) : distance <= line.reach;
      if (distance >= 0 && isJoined) stretches.at(-1).push(point);
      else stretches.push([point]);
    });
    const edge = (points, index) => points.map((point) => `${x(point[0]).toFixed(1)},${y(point[index]).toFixed(1)}`).join(" ");
    const group = add(area, "g", { class: line.isPick ? "line picked" : line.is_level ? "line level" : "line", color: line.colour });
    for (const points of stretches) {
      add(group, "polygon", { points: `${edge(points, 3)} ${edge(points.toReversed(), 1)}` });
      add(group, "polyline", { points: edge(points, 2) });
    }
    const hasDots = line.links || (line.points.length <= FEW_POINTS && !line.is_level);
    (hasDots ? line.points : stretches.filter((points) => points.length === 1).flat()).forEach((point, index) => {
      const link = line.links?.[index];
      const parent = link ? add(group, "a", { href: link.href, "aria-label": link.text, tabindex: -1 }) : group;
      add(parent, "circle", { cx: x(point[0]), cy: y(point[2]), r: link ? 4.5 : 2.5 });
    });
  }

  function phasesOf(chart) {
    const place = (phase) => ({ ...phase, ends: [phase.from, phase.to].map((at) => convert(timelines[0], phase.axis, chart.axis, at)) });
    return timelines[0].phases.map(place).filter(({ ends }) => !ends.includes(null)).map((phase) => ({ ...phase, ends: phase.ends.sort((a, b) => a - b) }));
  }

  function draw(chart) {
    const { plot, axis } = chart;
    const [width, height] = [plot.clientWidth - MARGIN.left - MARGIN.right, plot.clientHeight - MARGIN.top - MARGIN.bottom];
    chart.scale = null;
    if (width <= 0) return;
    const [[from, to], [least, most]] = [span(axis), valueRange(chart)];
    const x = (at) => (width * (at - from)) / (to - from);
    const y = (value) => height * (1 - (value - least) / (most - least));
    chart.scale = { x, y, width, at: (clientX) => from + (to - from) * clamp((clientX - plot.getBoundingClientRect().left - MARGIN.left) / width, 0, 1) };
    plot.replaceChildren();
    const frame = add(add(plot, "svg", { class: "drawn" }), "g", { transform: `translate(${MARGIN.left} ${MARGIN.top})` });
    for (const value of ticks([least, most], height / 21)) {
      add(frame, "line", { class: "grid", x2: width, y1: y(value), y2: y(value) });
      add(frame, "text", { x: -6, y: y(value) + 4, "text-anchor": "end" }, brief(value));
    }
    for (const [at, name] of axisTicks(chart, Math.max(width / 90, 3))) {
      add(frame, "text", { class: "tick", x: x(at), y: height + 17, "text-anchor": x(at) > width - 20 ? "end" : "middle" }, name);
    }
    const area = add(frame, "svg", { y: -5, width, height: height + 10, viewBox: `0 -5 ${width} ${height + 10}` });
    chart.phases = phasesOf(chart);
    for (const { name, colour, ends } of chart.phases) {
      add(area, "rect", { class: "phase", "data-name": name, x: x(ends[0]), width: Math.max(x(ends[1]) - x(ends[0]), 2), height, fill: colour });
    }
    const flags = timelines[0].flags.map((flag) => [convert(timelines[0], flag.axis, axis, flag.at), flag.name]);
    const shownFlags = flags.filter(([at]) => at !== null && at >= from && at <= to).sort(([a], [b]) => a - b);
    let isLowered = false;
    shownFlags.forEach(([at, name], index) => {
      add(frame, "line", { class: "flag", x1: x(at), x2: x(at), y2: height });
      isLowered = !isLowered && x(at) - x(shownFlags[index - 1]?.[0]) < 110;
      add(frame, "text", { class: "flag", x: x(at), y: isLowered ? 10 : -4, "text-anchor": x(at) > width - 45 ? "end" : "middle" }, name);
    });
    for (const line of chart.lines) drawLine(area, line, chart);
    chart.marker = add(area, "g", { class: "cursor" });
    showCursor(chart);
  }

  // Of several points at one position, as after a restart, it is the latest.
  function nearest(line, at) {
    const distance = (index) => Math.abs(line.points[index][0] - at);
    const best = line.points.reduce((found, _, index) => (distance(index) <= distance(found) ? index : found), 0);
    return line.points.length && distance(best) <= line.reach / BREAK_DISTANCES ? best : null;
  }

  function showCursor(chart) {
    const { axis, scale, marker, readout } = chart;
    if (!scale) return;
    marker.replaceChildren();
    const picked = chart.lines.find((line) => line.isPick);
    readout.textContent = picked ? `The pink line is ${picked.name}.` : "";
    if (cursor?.axis !== axis) return;
    add(marker, "line", { x1: scale.x(cursor.at), x2: scale.x(cursor.at), y2: "100%" });
    const parts = [];
    let place = positionName(axis, cursor.at);
    for (const line of chart.lines) {
      const index = nearest(line, cursor.at);
      if (index === null) continue;
      const [at, least, mean, most] = line.points[index];
      add(marker, "circle", { cx: scale.x(at), cy: scale.y(mean), r: 4, fill: line.colour });
      const range = exact(least) === exact(most) ? "" : ` (${exact(least)} to ${exact(most)})`;
      if (!parts.length) place = line.links?.[index].text ?? positionName(axis, at);
      parts.push(`${line.name && !line.links ? `${line.name} ` : ""}${exact(mean)}${range}`);
    }
    const phase = chart.phases.find(({ ends }) => ends[0] <= cursor.at && cursor.at <= ends[1]);
    readout.textContent = `${place}${phase ? `, ${phase.name}` : ""}: ${parts.join(" · ") || "no reading"}`;
  }

  function moveCursor(axis, at) {
    cursor = at === null ? null : { axis, at };
    charts.forEach(showCursor);
  }

  function zoom(axis, range) {
    const [from, to] = extents[axis];
    const width = range && clamp(range[1] - range[0], axis === "seconds" ? (to - from) / 1000 : 2, to - from);
    const start = range && clamp(range[0], from, to - width);
    if (range && width < to - from) zooms[axis] = [start, start + width];
    else delete zooms[axis];
    charts.forEach(draw);
  }

  function refresh() {
    if (!byId("charts")) return;
    timelines = JSON.parse(byId("charts").dataset.timelines);
    charts = [...document.querySelectorAll("figure.chart")].map(prepare);
    extents = Object.fromEntries([...new Set(charts.map((chart) => chart.axis))].map((axis) => [axis, extent(axis)]));
    charts.forEach(draw);
  }

  function onKey(chart, event) {
    const { axis } = chart;
    const [from, to] = span(axis);
    const at = cursor?.axis === axis ? cursor.at : null;
    const positions = [...new Set(chart.lines.flatMap((line) => line.points.map((point) => point[0])))].sort((a, b) => a - b);
    const go = (next) => {
      if (next === undefined) return;
      if (next < from || next > to) zoom(axis, [next - (to - from) / 2, next + (to - from) / 2]);
      moveCursor(axis, next);
    };
    const stride = event.shiftKey ? 10 : 1;
    const scaleBy = (factor, centre = at ?? (from + to) / 2) => zoom(axis, [from, to].map((end) => centre + (end - centre) * factor));
    const action = {
      ArrowRight: () => go(positions.filter((one) => (at === null ? one >= from : one > at)).slice(0, stride).at(-1)),
      ArrowLeft: () => go(positions.filter((one) => (at === null ? one <= to : one < at)).slice(-stride)[0]),
      Home: () => go(positions[0]),
      End: () => go(positions.at(-1)),
      "+": () => scaleBy(0.5),
      "=": () => scaleBy(0.5),
      "-": () => scaleBy(2),
      0: () => zoom(axis, null),
      Escape: () => zoom(axis, null),
      Enter: () => {
        const link = at !== null && chart.lines[0].links?.[nearest(chart.lines[0], at)];
        if (link) location.assign(link.href);
      },
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  const chartOf = (event) => charts.find((chart) => chart.scale && chart.plot.contains(event.target));
  const onChart = (type, handle) => document.addEventListener(type, (event) => chartOf(event) && handle(chartOf(event), event));
  let drag = null;
  const isDragging = (event) => drag && Math.abs(event.clientX - drag.clientX) >= LEAST_DRAG_PX;
  const dragged = (event) => [drag.clientX, event.clientX].map(drag.chart.scale.at).sort((a, b) => a - b);

  onChart("keydown", onKey);
  onChart("focusin", (chart) => charts.forEach((one) => one.readout.setAttribute("aria-live", one === chart ? "polite" : "off")));
  onChart("dblclick", (chart) => zoom(chart.axis, null));
  onChart("dragstart", (_, event) => event.preventDefault());
  onChart("pointerdown", (chart, event) => {
    drag = event.button ? null : { chart, clientX: event.clientX };
    moveCursor(chart.axis, chart.scale.at(event.clientX));
  });
  document.addEventListener("pointermove", (event) => {
    const chart = drag?.chart ?? chartOf(event);
    if (chart) moveCursor(chart.axis, chart.scale.at(event.clientX));
    if (!isDragging(event)) return;
    const [left, right] = dragged(event).map(chart.scale.x);
    add(chart.marker, "rect", { x: left, width: right - left, height: "100%" });
  });
  document.addEventListener("pointerup", (event) => {
    if (isDragging(event)) zoom(drag.chart.axis, dragged(event));
    drag = null;
  });
  document.addEventListener("pointercancel", () => (drag = null));

  document.addEventListener("change", ({ target }) => {
    if (target.id === "axis") {
      const before = target.value === "steps" ? "seconds" : "steps";
      const ends = zooms[before]?.map((at) => convert(timelines[0], before, target.value, at));
      zooms[target.value] = ends && !ends.includes(null) && ends[0] < ends[1] ? ends : undefined;
    }
    if (target.closest("#chart-controls")) refresh();
  });
  document.addEventListener("click", ({ target }) => {
    if (target.id === "zoom-out") Object.keys(extents).forEach((axis) => zoom(axis, null));
    const pick = target.dataset?.pick;
    if (!pick) return;
    byId(`pick-${pick.split("-")[0]}`).value = pick;
    refresh();
    if (target.matches("button")) charts.find((chart) => chart.picks[pick])?.plot.focus();
  });
  document.addEventListener("toggle", () => charts.forEach(draw), true);
  document.addEventListener("refreshed", refresh);
  window.addEventListener("resize", () => charts.forEach(draw));
  document.documentElement.classList.add("scripted");
  refresh();
})();
