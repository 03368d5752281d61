// What the three planes share: the volume, the mask, the crosshair, the zoom, the windows and the tool.

import { listen } from "./gestures.js";
import { Plane } from "./plane.js";

/** Width and level in Hounsfield units. */
export const CT_PRESETS = {
  "Soft tissue": [400, 40],
  Liver: [150, 70],
  Lung: [1500, -600],
  Bone: [1800, 400],
  Brain: [80, 40],
};
const LEAST_OPENING_MM = 160;

export class View {
  slices = null;
  tool = "move";
  label = 1;
  channel = 0;
  brushMm = 8;
  overlay = true;
  /** A decision is on its way, and edits would miss it. */
  isLocked = false;
  /** The preset that the reviewer last chose, which the next CT opens with. */
  preset = "Soft tissue";
  #piece = -1;

  /** `onChange` is called whenever something here has changed, and `onError` if a slice cannot be had. */
  constructor(container, onChange, onError) {
    Object.assign(this, { onChange, onError });
    this.planes = [2, 1, 0].map((axis) => new Plane(axis, this));
    this.active = this.planes[0];
    for (const plane of this.planes) {
      container.append(plane.element);
      listen(plane, this);
      plane.title.onclick = () => this.enlarge(plane);
      plane.slider.oninput = () => this.scroll(plane, plane.slider.valueAsNumber - this.cursor[plane.axis]);
    }
    this.enlarge(this.active);
  }

  /** Show a case, on its structures. The promise is kept once all three planes are on the screen. */
  async open(volume, mask, slices) {
    Object.assign(this, { volume, mask, slices });
    this.#piece = -1;
    this.label = Math.min(this.label, volume.labels.length);
    this.channel = Math.min(this.channel, volume.channels.length - 1);
    this.windows = volume.channels.map((channel) => this.#windowOf(channel, this.preset));
    this.fit();
    this.cursor = volume.opening.slice();
    if (volume.box) {
      const sides = volume.box.map(([start, stop], axis) => (stop - start) * volume.spacing[axis]);
      for (const plane of this.planes) {
        const field = Math.max(LEAST_OPENING_MM, 1.5 * sides[plane.across], 1.5 * sides[plane.up]);
        plane.closer = Math.max(1, this.fieldMm / field);
        if (plane.closer === 1) continue;
        for (const axis of [plane.across, plane.up]) this.centre[axis] = (volume.box[axis][0] + volume.box[axis][1]) / 2;
      }
    }
    await Promise.all(this.planes.map((plane) => slices.get(this.channel, plane.axis, this.cursor[plane.axis])));
    this.changed();
  }

  close() {
    this.slices = this.mask = null;
    this.changed();
  }

  changed() {
    for (const plane of this.planes) plane.update().catch(this.onError);
    this.onChange();
  }

  holds(voxel) {
    return voxel.every((index, axis) => index >= 0 && index < this.volume.shape[axis]);
  }

  inside(voxel) {
    return voxel.map((index, axis) => Math.max(0, Math.min(index, this.volume.shape[axis] - 1)));
  }

  scroll(plane, slices) {
    this.cursor = this.inside(this.cursor.with(plane.axis, this.cursor[plane.axis] + slices));
    this.changed();
  }

  /** Zoom about the middle, or about a point of a plane. */
  zoom(factor, plane, point) {
    const field = Math.max(8 * Math.min(...this.volume.spacing), Math.min(this.fieldMm / factor, 2 * this.#wholeMm));
    for (const axis of plane ? [plane.across, plane.up] : []) {
      this.centre[axis] = point[axis] + ((this.centre[axis] - point[axis]) * field) / this.fieldMm;
    }
    this.fieldMm = field;
  }

  fit() {
    this.centre = this.volume.shape.map((size) => size / 2);
    this.fieldMm = this.#wholeMm;
    for (const plane of this.planes) plane.closer = 1;
  }

  enlarge(large) {
    for (const plane of this.planes) plane.element.classList.toggle("large", plane === large);
  }

  setWindow(width, level) {
    if (width > 0 && Number.isFinite(level)) this.windows[this.channel] = [level - width / 2, level + width / 2];
  }

  choosePreset(name) {
    if (this.volume.channels[this.channel].ct) this.preset = name;
    this.windows[this.channel] = this.#windowOf(this.volume.channels[this.channel], name);
  }

  /** Go to the next of the pieces that the mask had when it was opened and still has, of any label or of one. */
  nextPiece(label) {
    const { pieces } = this.volume;
    const isWanted = (piece) =>
      this.mask.has(this.mask.indexOf(piece.voxel), piece.label) && piece.label === (label ?? piece.label);
    for (let step = 1; step <= pieces.length; step++) {
      const index = (this.#piece + step) % pieces.length;
      if (!isWanted(pieces[index]) || (pieces[index].voxel.join() === this.cursor.join() && step < pieces.length)) continue;
      this.#piece = index;
      this.cursor = pieces[index].voxel.slice();
      this.centre = this.cursor.map((voxel) => voxel + 0.5);
      return;
    }
  }

  get #wholeMm() {
    return 1.04 * Math.max(...this.volume.shape.map((size, axis) => size * this.volume.spacing[axis]));
  }

  #windowOf(channel, preset) {
    if (!channel.ct || !CT_PRESETS[preset]) return channel.window;
    const [width, level] = CT_PRESETS[preset];
    return [level - width / 2, level + width / 2];
  }
}
