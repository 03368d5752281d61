// A mask and the edits made to it. Voxels are in RAS order, with x varying fastest; class 0 is background.
// The next classes are the labels, counted from 1, and any further one is an overlap of several labels.

export class Mask {
  /** For each edit, the earlier class of every voxel that it changed. */
  #edits = [];

  constructor(classes, { shape, members, mayOverlap, labels }) {
    Object.assign(this, { classes, shape, members, mayOverlap, labels });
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

  has(index, label) {
    return this.members[this.classes[index]].includes(label);
  }

  /** The number of voxels that have any of these labels. */
  count(labels) {
    return this.members.reduce((sum, own, index) => sum + (own.some((each) => labels.includes(each)) ? this.counts[index] : 0), 0);
  }

  /** Give a voxel a label: beside its others if labels may overlap, and else in their place. */
  paint(index, label) {
    const others = this.mayOverlap ? this.members[this.classes[index]] : [];
    if (!this.has(index, label)) this.#set(index, this.#classOf([label, ...others]));
  }

  /** Take a label from a voxel if labels may overlap, and else whichever it has. */
  erase(index, label) {
    const others = this.mayOverlap ? this.members[this.classes[index]].filter((each) => each !== label) : [];
    this.#set(index, this.#classOf(others));
  }

  beginEdit() {
    if (this.#edits.at(-1)?.indices.length !== 0) this.#edits.push({ indices: [], before: [] });
  }

  #classOf(labels) {
    const found = this.members.findIndex((own) => own.length === labels.length && labels.every((each) => own.includes(each)));
    if (found < 0 && this.members.length === 256) throw new Error("The mask has too many different overlaps.");
    return found < 0 ? this.members.push(labels) - 1 : found;
  }

  #set(index, label) {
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

  /** Remove the 26-connected piece that holds this voxel, of the chosen label if the voxel has several. */
  removePiece(voxel, chosen) {
    const label = this.has(this.indexOf(voxel), chosen) ? chosen : this.members[this.classes[this.indexOf(voxel)]][0];
    if (!label) return;
    this.beginEdit();
    this.erase(this.indexOf(voxel), label);
    const [width, depth, height] = this.shape;
    // The list of removed voxels grows while it is walked.
    for (const index of this.#edits.at(-1).indices) {
      const [x, y, z] = [index % width, Math.floor(index / width) % depth, Math.floor(index / this.strides[2])];
      for (let k = Math.max(z - 1, 0); k <= Math.min(z + 1, height - 1); k++) {
        for (let j = Math.max(y - 1, 0); j <= Math.min(y + 1, depth - 1); j++) {
          for (let i = Math.max(x - 1, 0); i <= Math.min(x + 1, width - 1); i++) {
            const near = i + j * width + k * this.strides[2];
            if (this.has(near, label)) this.erase(near, label);
          }
        }
      }
    }
  }

  /** The edited voxels as runs of [first index, length, class], with the mask values of each class. */
  edits() {
    const runs = [];
    for (const index of Uint32Array.from(this.#edits.flatMap((edit) => edit.indices)).sort()) {
      const last = runs.at(-1);
      if (last && index < last[0] + last[1]) continue;
      if (last && index === last[0] + last[1] && this.classes[index] === last[2]) last[1]++;
      else runs.push([index, 1, this.classes[index]]);
    }
    return { runs, classes: this.members.map((own) => own.map((label) => this.labels[label - 1].value)) };
  }

  #put(index, label) {
    this.counts[this.classes[index]]--;
    this.counts[label]++;
    this.classes[index] = label;
  }
}
