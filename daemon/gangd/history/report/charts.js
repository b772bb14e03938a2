"use strict";
// Drawing. Everything is on canvases, since 10,000 jobs would be too many elements.

const GUTTER = 96;
const PALETTE = ["#3f7fd0", "#e08a2e", "#3fa06b", "#c9505a", "#8a68c4", "#2fa3ad", "#b08f2a", "#c963a5"];
const WHOLE_NODE = 1e6;
const EARLIEST_REAL_MS = 1e12;
const TICKS_S = [0.01, 0.1, 1, 5, 15, 60, 300, 900, 3600, 10800, 21600, 86400, 604800, 2592000, 7776000, 31536000];

function colourOf(index) {
  return PALETTE[index] ?? `hsl(${(index * 137.5) % 360} 50% 55%)`;
}

function duration(ms) {
  if (ms > 0 && ms < 1000) return `${Math.round(ms)}ms`;
  const s = Math.floor(ms / 1000);
  const units = [[Math.floor(s / 86400), "d"], [Math.floor(s / 3600) % 24, "h"], [Math.floor(s / 60) % 60, "m"], [s % 60, "s"]];
  const first = units.findIndex(([count]) => count);
  return first < 0 ? "0s" : units.slice(first, first + 2).filter(([count]) => count).map((unit) => unit.join("")).join("");
}

function clock(ms) {
  return ms < EARLIEST_REAL_MS ? duration(ms) : new Date(ms).toLocaleString("sv");
}

function surface(canvas) {
  const [width, height, scale] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [width * scale, height * scale];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const [ink, faint, line] = ["--ink", "--faint", "--line"].map((name) => style.getPropertyValue(name));
  return { pen, width, height, ink, faint, line };
}

function xOf(view, width, ms) {
  return GUTTER + ((ms - view.start) / (view.end - view.start)) * (width - GUTTER);
}

function timeAt(view, width, x) {
  return view.start + (Math.max(0, x - GUTTER) / (width - GUTTER)) * (view.end - view.start);
}

function drawAxis(canvas, view) {
  const { pen, width, faint } = surface(canvas);
  const least = ((view.end - view.start) * 140) / (width - GUTTER);
  const step = 1000 * (TICKS_S.find((s) => s * 1000 >= least) ?? least / 1000);
  pen.fillStyle = faint;
  for (let ms = Math.ceil(view.start / step) * step; ms < view.end; ms += step) {
    pen.fillRect(xOf(view, width, ms), 4, 1, 16);
    pen.fillText(clock(ms), xOf(view, width, ms) + 4, 10);
  }
}

// Gives each block its place in its node's lane: one strip, or several where the free part is split.
function stack(blocks) {
  const edges = blocks.flatMap((block) => [[block.start, 1, block], [Math.max(block.end, block.start + 0.5), 0, block]]);
  let free = [[0, Infinity]];
  let top = WHOLE_NODE;
  for (const [, starts, block] of edges.sort((a, b) => a[0] - b[0] || a[1] - b[1])) {
    if (!starts) {
      free = joined([...free, ...block.strips].sort((a, b) => a[0] - b[0]));
      continue;
    }
    const whole = free.findIndex(([from, to]) => Math.min(to, WHOLE_NODE) - from >= block.share);
    block.strips = [];
    for (let left = block.share, at = Math.max(whole, 0); left > 0; ) {
      const [from, to] = free[at];
      const taken = Math.min(left, to - from);
      block.strips.push([from, from + taken]);
      free.splice(at, 1, ...(taken < to - from ? [[from + taken, to]] : []));
      top = Math.max(top, from + taken);
      left -= taken;
    }
  }
  return top;
}

function joined(strips) {
  const result = [];
  for (const [from, to] of strips) {
    if (result.length && from === result.at(-1)[1]) result.at(-1)[1] = to;
    else result.push([from, to]);
  }
  return result;
}

// Returns the boxes that it drew, to find what is under the pointer.
function drawLanes(canvas, lanes, view, laneHeight, scrolled, selected) {
  const { pen, width, height, ink, faint, line } = surface(canvas);
  const boxes = [];
  const first = Math.floor(scrolled / laneHeight);
  lanes.slice(first, first + Math.ceil(height / laneHeight) + 1).forEach((lane, offset) => {
    const bottom = (first + offset + 1) * laneHeight - scrolled;
    const unit = (laneHeight - 3) / lane.top;
    pen.fillStyle = line;
    pen.fillRect(0, bottom - 1, width, 1);
    pen.fillStyle = faint;
    pen.fillText(lane.name, 0, bottom - laneHeight / 2, GUTTER - 6);
    for (const { job, start, end, strips } of lane.blocks) {
      if (end < view.start || start > view.end) continue;
      const x = Math.max(GUTTER, xOf(view, width, start));
      const w = Math.max(1, Math.min(width, xOf(view, width, end)) - x);
      for (const [from, to] of strips) {
        const [y, h] = [bottom - 2 - to * unit, (to - from) * unit];
        pen.globalAlpha = selected && job !== selected ? 0.7 : 1;
        pen.fillStyle = job.colour;
        pen.fillRect(x, y, w - (w > 3), Math.max(0.5, h - (h > 3)));
        pen.globalAlpha = 1;
        if (job === selected) {
          pen.strokeStyle = ink;
          pen.strokeRect(x + 0.5, y + 0.5, w - 2, h - 2);
        }
        if (h > 11 && w > 24 && pen.measureText(job.name).width < w - 6) {
          pen.fillStyle = "#fff";
          pen.fillText(job.name, x + 3, y + h / 2);
        }
        boxes.push({ x, y, w, h, job });
      }
    }
  });
  return boxes;
}

// The mean of a step function, given as [time, value] pairs, over each column of pixels.
function columnsOf(steps, view, count) {
  const columns = new Float64Array(count);
  const position = (ms) => Math.max(0, Math.min(count, ((ms - view.start) / (view.end - view.start)) * count));
  steps.forEach(([ms, value], index) => {
    const [from, to] = [position(ms), position(steps[index + 1]?.[0] ?? Infinity)];
    for (let column = Math.floor(from); value && column < to; column++) {
      columns[column] += value * (Math.min(to, column + 1) - Math.max(from, column));
    }
  });
  return columns;
}

function drawSeries(canvas, series, view, { stacked, isShare }) {
  const { pen, width, height, faint, line } = surface(canvas);
  const count = Math.max(1, width - GUTTER);
  const curves = series.map(({ steps }) => columnsOf(steps, view, count));
  for (let index = 1; stacked && index < curves.length; index++) {
    curves[index - 1].forEach((below, column) => (curves[index][column] += below));
  }
  const top = isShare ? 1 : Math.ceil(Math.max(1, ...(curves.at(-1) ?? [])) - 1e-6);
  const yOf = (value) => height - 7 - Math.min(1, value / top) * (height - 14);
  for (const value of [0, top]) {
    pen.fillStyle = line;
    pen.fillRect(GUTTER, yOf(value), count, 1);
    pen.fillStyle = faint;
    pen.fillText(isShare ? `${value * 100}%` : value, GUTTER - 38, yOf(value));
  }
  for (let index = curves.length - 1; index >= 0; index--) {
    pen.fillStyle = pen.strokeStyle = series[index].colour;
    pen.lineWidth = 1.5;
    pen.beginPath();
    curves[index].forEach((value, column) => pen.lineTo(GUTTER + column, yOf(value)));
    if (stacked) {
      pen.lineTo(width, yOf(0));
      pen.lineTo(GUTTER, yOf(0));
      pen.fill();
    } else {
      pen.stroke();
    }
  }
}
