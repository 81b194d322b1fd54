"""The gfx950 kernel for the largest tiles of W4A4 and W4A8, in Gluon. Its loads overlap its matrix instructions."""
