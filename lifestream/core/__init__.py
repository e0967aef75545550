"""The mathematics of LIFE: arrays in, frozen values out."""
