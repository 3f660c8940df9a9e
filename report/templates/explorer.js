// Shows what explorer.py worked out. No law is evaluated here: every number is looked up, or interpolated.
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("explorer-data").textContent);
  const { surface, sliders, sentences } = data;
  const chart = byId("valley");
  const MARGIN = { left: 56, right: 14, top: 12, bottom: 44 };
  const PRINTED = { width: 400, height: 270 };

  const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
  const flops = (x) => (x ? x.toExponential(2).replace(/\.?0*e\+?/, "e") : "0");
  const count = (x) => (x >= 1e15 || (x > 0 && x < 1e-3) ? flops(x) : compact.format(x));
  const percent = (x) => `${(100 * x).toFixed(1)}%`;
  const fill = (sentence, values) => sentence.replace(/\{(\w+)\}/g, (whole, name) => values[name] ?? whole);
  function show(name, x) {
    if (x > 1e200) return "unbounded";
    if (name === "loss") return x.toPrecision(4);
    if (name.endsWith("dollars")) return `$${x >= 0.01 && x < 100 ? x.toFixed(2) : count(x)}`;
    return /flops|compute/.test(name) ? flops(x) : count(x);
  }

  // The one or two entries of a rising list around a value, each with its weight.
  function around(list, value, scale = (x) => x) {
    const above = list.findIndex((x) => x >= value);
    if (above < 0 || (!above && value < list[0])) return null;
    if (list[above] === value) return [[above, 1]];
    const [low, at, high] = [list[above - 1], value, list[above]].map(isFinite(scale(list[above - 1])) ? scale : Number);
    const share = (at - low) / (high - low);
    return [[above - 1, 1 - share], [above, share]];
  }
  const corners = ([rows, columns]) => rows.flatMap(([i, a]) => columns.map(([j, b]) => [i, j, a * b]));
  const weighted = (terms) => terms.reduce((sum, [x, weight]) => sum + x * weight, 0);

  // Everything is nearly a power law of everything else, so values are interpolated by their logarithms.
  function lookUp(tables, cells) {
    const read = ([name, table]) => {
      const terms = cells.map(([i, j, weight]) => [table[i][table[i].length > 1 ? j : 0], weight]);
      const floor = name === "loss" ? surface.floor : 0;
      if (terms.some(([x]) => x === null)) return [name, null];
      if (terms.length === 1 || terms.some(([x]) => x <= floor)) return [name, weighted(terms)];
      return [name, floor + Math.exp(weighted(terms.map(([x, weight]) => [Math.log(x - floor), weight])))];
    };
    return Object.fromEntries(Object.entries(tables).map(read));
  }

  function showNumbers(column, model, withIntervals) {
    for (const [name] of data.rows) {
      const [cell, value] = [byId(`${column}-${name}`), model[name] ?? null];
      cell.textContent = value === null ? "–" : show(name, value);
      cell.dataset.value = value ?? "";
      const ends = [model[`${name}_low`], model[`${name}_high`]].map((x) => (x ? show(name, x) : ""));
      const known = withIntervals && ends[0] && ends[0] !== ends[1];
      const tooWide = model[`${name}_high`] > data.widestInterval * model[`${name}_low`];
      const text = tooWide && ends[1] !== "unbounded" ? "undetermined" : ends.join(" to ");
      byId(`${column}-${name}-interval`).textContent = known ? text : "";
    }
  }

  function verdict(mode, idle, answer) {
    if (answer.params === null) return sentences.impossible;
    if (mode === "given") return fill(sentences.cheapest, { share: percent(answer.waste) });
    if (answer.waste >= 0.0005) return fill(sentences.limited, { share: percent(answer.waste) });
    if (idle) return sentences.idle;
    if (answer.saving === undefined) return "";
    return fill(sentences.saving, { share: percent(answer.saving) });
  }

  function reach(answer) {
    const outside = Object.entries(data.ranges).flatMap(([name, [least, most]]) => {
      const x = answer[name === "flops" ? "train_flops" : name];
      const quantity = data.rangeNames[name];
      if (x > 1.01 * most) return fill(sentences.above, { quantity, times: count(x / most) });
      return x < least / 1.01 ? fill(sentences.below, { quantity, times: count(least / x) }) : [];
    });
    if (answer.params === null || !Object.keys(data.ranges).length) return "";
    return outside.length ? fill(sentences.outside, { distances: outside.join(", ") }) : sentences.inside;
  }

  function showWarnings(mode, cells, answer, atStart) {
    const found = new Map();
    // Between steps, each kind of warning is that of the nearest step which has one.
    for (const [i, j] of [...cells].sort((a, b) => a[2] - b[2])) {
      const here = data.warningsAt[mode][i][j].map((place) => data.warnings[place]);
      for (const { code } of here) found.set(code, here.filter((x) => x.code === code).map((x) => x.html));
    }
    const { corpus, worstLoss } = data;
    if (corpus && answer.tokens > corpus.tokens) {
      found.set(corpus.code, [fill(corpus.html, { epochs: (answer.tokens / corpus.tokens).toFixed(1) })]);
    }
    if (worstLoss && answer.loss > 1.05 * worstLoss) {
      found.set("above-every-run", [fill(sentences.aboveEveryRun, { loss: show("loss", worstLoss) })]);
    }
    // Where it opens, the page has already said these of the same answer.
    const said = (code) => atStart && document.querySelector(`.doubt[data-code="${code}"]`);
    const fresh = [...found].filter(([code]) => answer.params !== null && !said(code));
    byId("explorer-warnings").innerHTML = fresh.flatMap(([, all]) => all).map((html) => `<p class="doubt">${html}</p>`).join("");
  }

  function add(parent, tag, attributes, text) {
    const node = document.createElementNS(chart.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    if (text) node.textContent = text;
    return parent.appendChild(node);
  }

  // The loss of each size for this many FLOPs, of which it spends `served` tokens' worth on serving.
  function valley(budget, served, [small, large]) {
    return Array.from({ length: 121 }, (_, k) => small * (large / small) ** (k / 120)).flatMap((size) => {
      const rows = around(surface.logParams, Math.log(size));
      const cost = rows && Math.exp(weighted(rows.map(([i, weight]) => [surface.logCost[i], weight])));
      const columns = rows && around(surface.logTokens, Math.log(budget / cost - served));
      if (!columns) return [];
      const height = weighted(corners([rows, columns]).map(([i, j, weight]) => [surface.heights[i][j], weight]));
      return [[size, surface.floor + Math.exp(height)]];
    });
  }

  function drawAxes(x, y, [small, large], [low, high], width, height) {
    const decades = Math.log10(large / small);
    const room = (width - MARGIN.left) / 52 / decades;
    const stride = Math.ceil(1 / room);
    for (let power = Math.floor(Math.log10(small)); 10 ** power < large; power++) {
      for (const size of room >= 2.2 ? [10 ** power, 3 * 10 ** power] : power % stride ? [] : [10 ** power]) {
        if (size < small || size > large) continue;
        add(chart, "line", { class: "grid", x1: x(size), x2: x(size), y1: MARGIN.top, y2: y(low) });
        add(chart, "text", { x: x(size), y: y(low) + 17, "text-anchor": "middle" }, count(size));
      }
    }
    const unit = 10 ** Math.floor(Math.log10((high - low) / 6));
    const step = unit * [1, 2, 5, 10].find((m) => (high - low) / (unit * m) <= 7);
    const digits = Math.min(8, Math.max(0, -Math.floor(Math.log10(step) + 1e-9)));
    for (let k = Math.ceil(low / step); k * step < high; k++) {
      const at = y(k * step);
      add(chart, "line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: at, y2: at });
      add(chart, "text", { x: MARGIN.left - 6, y: at + 4, "text-anchor": "end" }, (k * step).toFixed(digits));
    }
    add(chart, "text", { x: (MARGIN.left + width) / 2, y: height - 6, "text-anchor": "middle" }, "Parameters");
    const turned = `translate(11 ${y((low + high) / 2)}) rotate(-90)`;
    add(chart, "text", { transform: turned, "text-anchor": "middle" }, `Loss, ${data.lossUnit}`);
  }

  function draw(mode, idle, reference, answer, { width, height }) {
    chart.replaceChildren();
    chart.setAttribute("viewBox", `0 0 ${width} ${height}`);
    const models = [reference, answer].filter((model) => model.params !== null);
    if (!models.length || !width) return;
    const [main] = models;
    const [params, levels] = ["params", "loss"].map((name) => models.map((model) => model[name]));
    const sizes = [Math.min(main.params / 25, Math.min(...params) / 5), Math.max(main.params * 25, Math.max(...params) * 5)];
    const near = valley(main.train_flops, 0, [main.params / 25, main.params * 25]).map(([, loss]) => loss);
    const bottom = Math.min(...near, ...levels);
    // A steep law's far walls would flatten its bottom out of sight.
    const rim = Math.min(Math.max(...near), 4 * bottom);
    const depth = Math.max(rim - bottom, 1.6 * (Math.max(...levels) - bottom), 1e-4 * bottom);
    const losses = [Math.max(0, bottom - 0.4 * depth), bottom + depth];
    const x = (size) =>
      MARGIN.left + ((width - MARGIN.left - MARGIN.right) * Math.log(size / sizes[0])) / Math.log(sizes[1] / sizes[0]);
    const y = (loss) =>
      MARGIN.top + ((height - MARGIN.top - MARGIN.bottom) * (losses[1] - loss)) / (losses[1] - losses[0]);
    drawAxes(x, y, sizes, losses, width, height);

    const frame = { x: MARGIN.left, y: MARGIN.top, width: x(sizes[1]) - MARGIN.left, height: y(losses[0]) - MARGIN.top };
    add(add(chart, "clipPath", { id: "frame" }), "rect", frame);
    const plot = add(chart, "g", { "clip-path": "url(#frame)" });
    const line = (kind, points) => {
      const placed = points.map(([size, loss]) => `${x(size).toFixed(1)},${Math.max(y(loss), -1e4).toFixed(1)}`);
      add(plot, "polyline", { class: kind, points: placed.join(" ") });
    };
    for (const step of [-4, -3, -2, -1, 1, 2]) line("other", valley(main.train_flops * 10 ** (step / 2), 0, sizes));
    if (main === reference) line("reference", valley(reference.train_flops, 0, sizes));
    if (answer.params !== null && !idle) {
      const share = answer[`inference_${data.costUnit}`] / answer[`train_${data.costUnit}`];
      if (mode !== "match") line("answer", valley(answer.train_flops * (1 + share), answer.tokens * share, sizes));
      if (mode !== "budget") line("answer level", models.map((model) => [model.params, model.loss]));
    }
    if (reference.params_low) {
      const ends = [reference.params_low, Math.min(reference.params_high, sizes[1])];
      line("reference interval", ends.map((size) => [size, reference.loss]));
    }
    const shapes = [["reference", reference, "circle", { r: 9 }], ["answer", answer, "path", { d: "M0-7 7 0 0 7-7 0z" }]];
    for (const [name, model, tag, shape] of shapes.filter(([, model]) => model.params !== null)) {
      const transform = `translate(${x(model.params)} ${y(model.loss)})`;
      add(plot, tag, { id: `${name}-marker`, class: `${name} marker`, transform, ...shape });
    }
  }

  const values = sliders.map(({ stops, start }) => stops[start]);
  const locate = (k, value) =>
    around(sliders[k].stops, value, (x) => Math.log(x - (sliders[k].name === "loss" ? surface.floor : 0)));

  function update(size = chart.getBoundingClientRect()) {
    const mode = document.querySelector("input[name=mode]:checked")?.value ?? data.mode;
    const cells = corners(values.map((value, k) => locate(k, value)));
    const [reference, answer] = [data.reference, data.modes[mode]].map((tables) => lookUp(tables, cells));
    const idle = sliders[1].name === "served" && !values[1];
    showNumbers("reference", reference, true);
    showNumbers("answer", answer, !idle);
    byId("typed-note").textContent =
      cells.length > 1 ? "Interpolated between the sliders' steps. isoflop size gives the exact answer." : "";
    byId("verdict").textContent = `${verdict(mode, idle, answer)} ${reach(answer)}`;
    showWarnings(mode, cells, answer, sliders.every(({ stops, start }, k) => values[k] === stops[start]));
    draw(mode, idle, reference, answer, size);
  }

  sliders.forEach(({ name, stops }, k) => {
    const [slider, typed] = [byId(`slider-${k}`), byId(`typed-${k}`)];
    const ends = [stops[0], stops.at(-1)].map((x) => show(name, x));
    ends.forEach((text, side) => (byId(`ends-${k}`).children[side].textContent = text));
    const set = (value, text = show(name, value)) => {
      values[k] = typed.dataset.value = value;
      typed.value = slider.ariaValueText = text;
      typed.ariaInvalid = null;
      slider.value = locate(k, value).sort((a, b) => b[1] - a[1])[0][0];
    };
    slider.oninput = () => {
      set(stops[slider.value]);
      update();
    };
    typed.onchange = () => {
      const text = typed.value.trim();
      const number = name === "served" && /^(none)?$/i.test(text) ? 0 : parseNumber(text);
      const value = stops.find((x) => Math.abs(x - number) <= 1e-9 * x || show(name, x) === text) ?? number;
      if (locate(k, value)) {
        set(value, text || "0");
        return update();
      }
      typed.ariaInvalid = true;
      const remedy = isNaN(value) ? "Type a number like 1e22, 70B or 1.4T." : `This page covers ${ends.join(" to ")}; isoflop size takes any value.`;
      byId("typed-note").textContent = `${remedy} Still showing ${show(name, values[k])}.`;
    };
    set(values[k]);
  });
  for (const radio of document.getElementsByName("mode")) radio.onchange = () => update();
  addEventListener("resize", () => matchMedia("print").matches || update());
  addEventListener("beforeprint", () => update(PRINTED));
  addEventListener("afterprint", () => setTimeout(update));
  update();
})();
