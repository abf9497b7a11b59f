"""All PTX and MLIR. The interpreter cannot run these, so each piece has a stand-in beside it."""
