// One of the three planes. Both of its axes run backwards on the screen, which gives the radiological convention:
// the patient's right is on the left, the front is on the left or at the top, and the head is at the top.

import { element } from "./dom.js";

const VIEWS = [
  { name: "Sagittal", across: 1, up: 2, sides: "APSI" },
  { name: "Coronal", across: 0, up: 2, sides: "RLSI" },
  { name: "Axial", across: 0, up: 1, sides: "RLAP" },
];
const FILL = 0.16;
const CROSSHAIR_GAP = 14;

export class Plane {
  /** The slice on the screen. It lags behind the crosshair while the next one is on its way. */
  shown = null;
  /** Where the pointer is, in pixels. */
  pointer = null;
  /** How much closer than the view's common zoom this plane is. A long, thin structure is small in one of them. */
  closer = 1;
  #grey = document.createElement("canvas");
  #loading = false;

  /** `view` holds what all three planes share: the volume, the mask, the crosshair and the display's settings. */
  constructor(axis, view) {
    Object.assign(this, { axis, view }, VIEWS[axis]);
    this.canvas = element("canvas", { ariaLabel: this.name });
    this.title = element("button", { title: "Show this plane large" });
    this.slider = element("input", { type: "range", min: 0, ariaLabel: `${this.name} slice` });
    const sides = ["left", "right", "top", "bottom"].map((side, index) =>
      element("span", { className: `side ${side}` }, this.sides[index]),
    );
    const frame = element("div", { className: "frame" }, this.canvas, ...sides);
    this.element = element("div", { className: "plane" }, this.title, frame, this.slider);
    new ResizeObserver(() => this.draw()).observe(frame);
  }

  /** Pixels for each millimetre. */
  get scale() {
    return (this.closer * Math.min(this.canvas.clientWidth, this.canvas.clientHeight)) / this.view.fieldMm;
  }

  /** From coordinates along the plane's two axes, in which voxel `i` spans `i` to `i + 1`, to pixels. */
  toPixels(u, v) {
    const { centre, volume } = this.view;
    return [
      this.canvas.clientWidth / 2 - (u - centre[this.across]) * volume.spacing[this.across] * this.scale,
      this.canvas.clientHeight / 2 - (v - centre[this.up]) * volume.spacing[this.up] * this.scale,
    ];
  }

  /** The point of the volume under a pixel, in the same coordinates. */
  pointAt([x, y]) {
    const { centre, volume } = this.view;
    const point = [];
    point[this.axis] = this.shown.index + 0.5;
    point[this.across] = centre[this.across] - (x - this.canvas.clientWidth / 2) / this.scale / volume.spacing[this.across];
    point[this.up] = centre[this.up] - (y - this.canvas.clientHeight / 2) / this.scale / volume.spacing[this.up];
    return point;
  }

  /** Fetch the crosshair's slice, one request at a time, and draw it. */
  async update() {
    const { view } = this;
    const isCurrent = () =>
      this.shown?.slices === view.slices && this.shown.index === view.cursor[this.axis] && this.shown.channel === view.channel;
    if (this.#loading) return;
    this.#loading = true;
    try {
      while (view.slices && !isCurrent()) {
        const wanted = { slices: view.slices, index: view.cursor[this.axis], channel: view.channel };
        const values = await wanted.slices.get(wanted.channel, this.axis, wanted.index);
        if (wanted.slices === view.slices) this.shown = { ...wanted, values };
        this.draw();
      }
    } finally {
      this.#loading = false;
    }
    this.draw();
  }

  draw() {
    const { canvas, shown, view } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((side) => side * devicePixelRatio);
    if (!shown || shown.slices !== view.slices) return;
    const { shape, spacing } = view.volume;
    this.title.textContent = `${this.name} ${shown.index + 1}/${shape[this.axis]}`;
    Object.assign(this.slider, { max: shape[this.axis] - 1, value: view.cursor[this.axis] });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const toScreen = new DOMMatrix([
      -spacing[this.across] * this.scale, 0, 0, -spacing[this.up] * this.scale, ...this.toPixels(0, 0),
    ]);
    pen.save();
    pen.setTransform(pen.getTransform().multiply(toScreen));
    pen.drawImage(this.#windowed(), 0, 0);
    pen.restore();
    if (view.overlay) {
      this.#drawMask(pen, toScreen);
      this.#drawCrosshair(pen);
    }
    if (this.pointer && ["brush", "eraser"].includes(view.tool)) {
      pen.strokeStyle = view.tool === "brush" ? view.volume.labels[view.label - 1].colour : "#fff";
      pen.beginPath();
      pen.arc(...this.pointer, (view.brushMm / 2) * this.scale, 0, 2 * Math.PI);
      pen.stroke();
    }
  }

  #windowed() {
    const { shown, view } = this;
    const [low, high] = view.windows[shown.channel];
    if (shown.window?.[0] === low && shown.window[1] === high) return this.#grey;
    const image = new ImageData(view.volume.shape[this.across], view.volume.shape[this.up]);
    for (let pixel = 0, gain = 255 / (high - low); pixel < shown.values.length; pixel++) {
      image.data[4 * pixel] = image.data[4 * pixel + 1] = image.data[4 * pixel + 2] = (shown.values[pixel] - low) * gain;
      image.data[4 * pixel + 3] = 255;
    }
    Object.assign(this.#grey, { width: image.width, height: image.height }).getContext("2d").putImageData(image, 0, 0);
    shown.window = [low, high];
    return this.#grey;
  }

  /** Tint each label, and outline it along the true borders of its voxels. */
  #drawMask(pen, toScreen) {
    const { mask, volume } = this.view;
    const [width, height] = [mask.shape[this.across], mask.shape[this.up]];
    const [right, above] = [mask.strides[this.across], mask.strides[this.up]];
    const shapes = new Map();
    for (let v = 0; v < height; v++) {
      let index = this.shown.index * mask.strides[this.axis] + v * above;
      for (let u = 0; u < width; u++, index += right) {
        if (!mask.classes[index]) continue;
        for (const label of mask.members[mask.classes[index]]) {
          if (!shapes.has(label)) shapes.set(label, { area: new Path2D(), border: new Path2D(), start: 0 });
          const shape = shapes.get(label);
          const edge = (u0, v0, u1, v1) => (shape.border.moveTo(u0, v0), shape.border.lineTo(u1, v1));
          if (u === 0 || !mask.has(index - right, label)) edge((shape.start = u), v, u, v + 1);
          if (u === width - 1 || !mask.has(index + right, label)) {
            edge(u + 1, v, u + 1, v + 1);
            shape.area.rect(shape.start, v, u + 1 - shape.start, 1);
          }
          if (v === 0 || !mask.has(index - above, label)) edge(u, v, u + 1, v);
          if (v === height - 1 || !mask.has(index + above, label)) edge(u, v + 1, u + 1, v + 1);
        }
      }
    }
    const onScreen = (path) => {
      const moved = new Path2D();
      moved.addPath(path, toScreen);
      return moved;
    };
    pen.lineWidth = 1.5;
    for (const [label, { area, border }] of shapes) {
      pen.fillStyle = pen.strokeStyle = volume.labels[label - 1].colour;
      pen.globalAlpha = FILL;
      pen.fill(onScreen(area));
      pen.globalAlpha = 1;
      pen.stroke(onScreen(border));
    }
  }

  #drawCrosshair(pen) {
    const [x, y] = this.toPixels(this.view.cursor[this.across] + 0.5, this.view.cursor[this.up] + 0.5);
    const far = this.canvas.clientWidth + this.canvas.clientHeight;
    Object.assign(pen, { lineWidth: 1, strokeStyle: "#6cb4ff55" }).beginPath();
    for (const [dx, dy] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
      pen.moveTo(x + dx * CROSSHAIR_GAP, y + dy * CROSSHAIR_GAP);
      pen.lineTo(x + dx * far, y + dy * far);
    }
    pen.stroke();
  }
}
