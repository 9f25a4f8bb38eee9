"""What every trainer does to name mistakes early and to keep a run safe."""
