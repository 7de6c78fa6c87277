# For `volnet bench`: three levels of valid 3 x 3 x 3 convolutions with summed skips. 132^3 gives 92^3.
volnet: 1
network:
  unet: {widths: [32, 64, 128], padding: valid, skip: sum, norm: none}
