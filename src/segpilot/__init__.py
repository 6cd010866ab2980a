"""3D medical segmentation on MONAI from one YAML file, with a preflight for your data."""
