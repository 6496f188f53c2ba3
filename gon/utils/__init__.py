"""What every layer uses: errors, files, devices, resampling and PCA."""
