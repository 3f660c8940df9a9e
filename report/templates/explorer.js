// Draws what explorer.py worked out. No law is evaluated here: every number is looked up.
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("explorer-data").textContent);
  const chart = byId("valley");
  const MARGIN = { left: 56, right: 14, top: 12, bottom: 44 };

  const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
  const flops = (x) => (x ? x.toExponential(2).replace(/\.?0*e\+?/, "e") : "0");
  const count = (x) => (x >= 1e15 || (x > 0 && x < 1e-3) ? flops(x) : compact.format(x));
  const FORMATS = {
    params: count,
    tokens: count,
    tokens_per_param: count,
    loss: (x) => x.toPrecision(4),
    train_flops: flops,
    inference_flops: flops,
    reach: (x) => (x > 1.01 ? `${x < 1e6 ? x.toLocaleString("en-US") : flops(x)}×` : "no"),
  };

  function add(parent, tag, attributes, text) {
    const node = document.createElementNS(chart.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    if (text) node.textContent = text;
    return parent.appendChild(node);
  }

  function showNumbers(trained, serving, intervals) {
    for (const [name, format] of Object.entries(FORMATS)) {
      for (const [column, model] of [["trained", trained], ["serving", serving]]) {
        const cell = byId(`${column}-${name}`);
        const known = model.params !== null && model[name] !== null;
        cell.textContent = known ? format(model[name]) : "–";
        cell.dataset.value = known ? model[name] : "";
      }
      const ends = intervals?.[name] ?? [];
      byId(`interval-${name}`).textContent = ends.map((x) => (x === null ? "∞" : format(x))).join(" to ");
    }
  }

  function verdict(mode, served, serving) {
    if (!served) return "Nothing is served, so the two models are the same.";
    if (serving.params === null) return "No model can serve that many tokens on this compute.";
    const saving = `${(100 * serving.saving).toFixed(1)}% less over its life`;
    return mode === "match"
      ? `For the same loss, the serving-aware model costs ${saving}.`
      : `It costs ${saving} than the training-optimal model of its loss.`;
  }

  const valley = (i) => data.valleySteps.map((step, k) => [data.trained.params[i] * 10 ** step, data.valleys[i][k]]);

  function servedValley(i, j, bottom) {
    const wall = ({ end, loss }) =>
      data.wallSteps.map((step, k) => [bottom.params * (end[i][j] / bottom.params) ** step, loss[i][j][k]]);
    return [...wall(data.walls.left).reverse(), [bottom.params, bottom.loss], ...wall(data.walls.right)];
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
    add(chart, "text", { transform: turned, "text-anchor": "middle" }, `Loss, ${data.unit}`);
  }

  function draw(i, j, mode, trained, serving, intervals) {
    chart.replaceChildren();
    if (trained.params === null) return;
    const { width, height } = chart.getBoundingClientRect();
    const shown = serving.params === null ? trained : serving;
    const sizes = [Math.min(trained.params / 25, shown.params / 5), trained.params * 25];
    const inView = valley(i).filter(([size]) => Math.abs(Math.log(size / trained.params)) < Math.log(25));
    // A steep law's far walls would flatten its bottom out of sight.
    const rim = Math.min(Math.max(...inView.map(([, loss]) => loss)), 4 * trained.loss);
    const depth = Math.max(rim - trained.loss, 1.6 * (shown.loss - trained.loss), 1e-4 * trained.loss);
    const losses = [Math.max(0, trained.loss - 0.4 * depth), trained.loss + depth];
    const x = (size) =>
      MARGIN.left + ((width - MARGIN.left - MARGIN.right) * Math.log(size / sizes[0])) / Math.log(sizes[1] / sizes[0]);
    const y = (loss) =>
      MARGIN.top + ((height - MARGIN.top - MARGIN.bottom) * (losses[1] - loss)) / (losses[1] - losses[0]);
    drawAxes(x, y, sizes, losses, width, height);

    const frame = { x: MARGIN.left, y: MARGIN.top, width: x(sizes[1]) - MARGIN.left, height: y(losses[0]) - MARGIN.top };
    add(add(chart, "clipPath", { id: "frame" }), "rect", frame);
    const plot = add(chart, "g", { "clip-path": "url(#frame)" });
    const line = (kind, points) => {
      const known = points.filter(([size, loss]) => size > 0 && loss !== null);
      add(plot, "polyline", { class: kind, points: known.map(([size, loss]) => `${x(size)},${y(loss)}`).join(" ") });
    };
    data.budgetLabels.forEach((label, k) => /^[13]e/.test(label) && k !== i && line("other", valley(k)));
    line("trained", valley(i));
    if (j && shown === serving) {
      if (mode === "budget") line("serving", servedValley(i, j, serving));
      else line("serving level", [serving, trained].map((model) => [model.params, model.loss]));
    }
    if (intervals) {
      const [from, to] = intervals.params;
      line("trained interval", [from, to ?? sizes[1]].map((size) => [size, trained.loss]));
    }
    const at = (model) => `translate(${x(model.params)} ${y(model.loss)})`;
    add(plot, "circle", { id: "trained-marker", class: "trained marker", r: 9, transform: at(trained) });
    if (shown === serving) {
      add(plot, "path", { id: "serving-marker", class: "serving marker", d: "M0-7 7 0 0 7-7 0z", transform: at(serving) });
    }
  }

  function update() {
    const [i, j] = ["compute", "served"].map((id) => Number(byId(id).value));
    const mode = document.querySelector("input[name=mode]:checked").value;
    const pick = (table, read) => Object.fromEntries(Object.entries(table).map(([name, x]) => [name, x && read(x)]));
    const trained = { ...pick(data.trained, (x) => x[i]), inference_flops: data.trained.serving[i][j] };
    const serving = pick(data.modes[mode], (x) => x[i][j]);
    const labels = { compute: `${data.budgetLabels[i]} FLOPs`, served: j ? count(data.demands[j]) : "none" };
    for (const [id, value] of [["compute", data.budgets[i]], ["served", data.demands[j]]]) {
      byId(`${id}-value`).textContent = labels[id];
      byId(`${id}-value`).dataset.value = value;
      byId(id).setAttribute("aria-valuetext", labels[id]);
    }
    showNumbers(trained, serving, data.intervals?.[i]);
    byId("verdict").textContent = verdict(mode, j, serving);
    draw(i, j, mode, trained, serving, data.intervals?.[i]);
  }

  byId("explorer").addEventListener("input", update);
  addEventListener("resize", update);
  update();
})();
