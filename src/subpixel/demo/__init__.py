"""The demo aligns one photograph to another: with a small deformable network, and by descent on a warp."""
