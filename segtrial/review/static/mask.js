// A mask and the edits made to it. Voxels are in RAS order, with x varying fastest; class 0 is background.

export class Mask {
  /** For each edit, the earlier class of every voxel that it changed. */
  #edits = [];

  constructor(classes, shape) {
    this.classes = classes;
    this.shape = shape;
    this.strides = [1, shape[0], shape[0] * shape[1]];
    this.counts = new Uint32Array(256);
    for (let index = 0; index < classes.length; index++) if (classes[index]) this.counts[classes[index]]++;
  }

  get isEdited() {
    return this.#edits.some((edit) => edit.indices.length);
  }

  indexOf([x, y, z]) {
    return x + y * this.strides[1] + z * this.strides[2];
  }

  beginEdit() {
    if (this.#edits.at(-1)?.indices.length !== 0) this.#edits.push({ indices: [], before: [] });
  }

  set(index, label) {
    if (this.classes[index] === label) return;
    const edit = this.#edits.at(-1);
    edit.indices.push(index);
    edit.before.push(this.classes[index]);
    this.#put(index, label);
  }

  /** Take back the last edit that changed something or, with `evenIfEmpty`, just the last one. */
  undo(evenIfEmpty = false) {
    while (!evenIfEmpty && this.#edits.at(-1)?.indices.length === 0) this.#edits.pop();
    const { indices, before } = this.#edits.pop() ?? { indices: [] };
    for (let step = indices.length - 1; step >= 0; step--) this.#put(indices[step], before[step]);
  }

  /** Remove the 26-connected piece of one label that holds this voxel. */
  removePiece(voxel) {
    const label = this.classes[this.indexOf(voxel)];
    if (!label) return;
    this.beginEdit();
    this.set(this.indexOf(voxel), 0);
    const [width, depth, height] = this.shape;
    // The list of removed voxels grows while it is walked.
    for (const index of this.#edits.at(-1).indices) {
      const [x, y, z] = [index % width, Math.floor(index / width) % depth, Math.floor(index / this.strides[2])];
      for (let k = Math.max(z - 1, 0); k <= Math.min(z + 1, height - 1); k++) {
        for (let j = Math.max(y - 1, 0); j <= Math.min(y + 1, depth - 1); j++) {
          for (let i = Math.max(x - 1, 0); i <= Math.min(x + 1, width - 1); i++) {
            const near = i + j * width + k * this.strides[2];
            if (this.classes[near] === label) this.set(near, 0);
          }
        }
      }
    }
  }

  /** The edited voxels as runs of [first index, length, class]. */
  runs() {
    const runs = [];
    for (const index of Uint32Array.from(this.#edits.flatMap((edit) => edit.indices)).sort()) {
      const last = runs.at(-1);
      if (last && index < last[0] + last[1]) continue;
      if (last && index === last[0] + last[1] && this.classes[index] === last[2]) last[1]++;
      else runs.push([index, 1, this.classes[index]]);
    }
    return runs;
  }

  #put(index, label) {
    this.counts[this.classes[index]]--;
    this.counts[label]++;
    this.classes[index] = label;
  }
}
