// What the mouse, a pen and fingers do on a plane.

const WHEEL_PIXELS = 40;

export function listen(plane, view) {
  const { canvas } = plane;
  const pointers = new Map();
  let tool = null;
  let wheel = 0;
  const place = (event) => {
    const { left, top } = canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const isReady = () => view.slices && plane.shown?.slices === view.slices && !view.isLocked;

  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    if (!isReady()) return;
    document.activeElement?.blur();
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, place(event));
    if (pointers.size > 1) {
      // The first finger of a pinch was not meant to paint.
      if (tool === "brush" || tool === "eraser") view.mask.undo(true);
      tool = "pinch";
    } else {
      tool = event.button === 2 ? "window" : event.button === 1 || event.shiftKey ? "pan" : view.tool;
      if (tool === "brush" || tool === "eraser") view.mask.beginEdit();
      drag(plane, view, tool, place(event), place(event));
    }
    view.changed();
  };
  canvas.onpointermove = (event) => {
    const [before, now] = [pointers.get(event.pointerId), place(event)];
    plane.pointer = event.pointerType === "touch" ? null : now;
    view.active = plane;
    if (!before || !isReady()) return plane.draw();
    pointers.set(event.pointerId, now);
    const other = [...pointers.values()].find((each) => each !== now);
    if (other) {
      const apart = ([x, y]) => Math.max(1, Math.hypot(x - other[0], y - other[1]));
      drag(plane, view, "pan", before, before.map((value, axis) => (value + now[axis]) / 2));
      view.zoom(apart(now) / apart(before));
    } else {
      drag(plane, view, tool, before, now);
    }
    view.changed();
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const wasDown = pointers.delete(event.pointerId);
    if (!wasDown || !isReady() || event.type !== "pointerup" || tool !== "remove") return;
    const voxel = plane.pointAt(place(event)).map(Math.floor);
    if (view.holds(voxel)) view.mask.removePiece(voxel, view.label);
    view.changed();
  };
  canvas.onpointerleave = () => {
    plane.pointer = null;
    plane.draw();
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (!isReady()) return;
    if (event.ctrlKey) {
      view.zoom(Math.exp(-Math.max(-20, Math.min(20, event.deltaY)) / 100), plane, plane.pointAt(place(event)));
      return view.changed();
    }
    // A wheel sends one large step for each notch, and a touchpad many small ones.
    wheel += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_PIXELS : event.deltaY;
    if (Math.abs(wheel) < WHEEL_PIXELS) return;
    view.scroll(plane, -Math.sign(wheel));
    wheel = 0;
  };
}

function drag(plane, view, tool, before, now) {
  const [from, to] = [plane.pointAt(before), plane.pointAt(now)];
  if (tool === "move") {
    view.cursor = view.inside(to.map(Math.floor));
  } else if (tool === "pan") {
    view.centre = view.centre.map((value, axis) => value + from[axis] - to[axis]);
  } else if (tool === "window") {
    const [low, high] = view.windows[view.channel];
    const width = (high - low) * Math.exp((now[0] - before[0]) / 200);
    view.setWindow(width, (low + high) / 2 + (width * (now[1] - before[1])) / 300);
  } else if (tool === "brush" || tool === "eraser") {
    paint(plane, view, from, to, tool === "brush" ? "paint" : "erase");
  }
}

/** Paint the voxels that the line passes through, and those whose centres are within the brush's radius of it. */
function paint(plane, view, from, to, action) {
  const { spacing } = view.volume;
  const { across, up } = plane;
  const radius = view.brushMm / 2;
  const [reachU, reachV] = [across, up].map((axis) => Math.ceil(radius / spacing[axis]));
  const steps = Math.ceil(2 * Math.hypot(to[across] - from[across], to[up] - from[up]));
  view.overlay = true;
  for (let step = 0; step <= steps; step++) {
    const point = to.map((value, axis) => value + ((from[axis] - value) * step) / (steps || 1));
    for (let du = -reachU; du <= reachU; du++) {
      for (let dv = -reachV; dv <= reachV; dv++) {
        const voxel = point.map(Math.floor);
        voxel[across] += du;
        voxel[up] += dv;
        const mm = (axis) => (voxel[axis] + 0.5 - point[axis]) * spacing[axis];
        const isCovered = (!du && !dv) || Math.hypot(mm(across), mm(up)) <= radius;
        if (isCovered && view.holds(voxel)) view.mask[action](view.mask.indexOf(voxel), view.label);
      }
    }
  }
}
