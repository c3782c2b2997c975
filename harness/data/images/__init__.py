"""Sources of images: .npz files, torchvision's downloads and folders of image files.

All of them keep images as uint8 NHWC, and crop, flip and normalise them on the device, a batch at
a time. A .npz file may hold plain features instead, which are left as they are.
"""
