"""What has to be done to OneFlow's shared libraries. Nothing here imports OneFlow."""
