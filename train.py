"""Train a GON. `python train.py FLAGS` is the same as `gon train FLAGS`.

Three files lead to the method: gon/api/train.py runs the training, gon/model.py defines the loss,
and gon/origin.py computes each latent as a gradient at the origin.
"""

import gon
from gon.cli import command_context, parse_train_flags

if __name__ == "__main__":
    with command_context():
        flags = parse_train_flags()
        gon.train(**flags)
