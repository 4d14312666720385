"""The MONAI Deploy app. It needs an environment with the App SDK: see docs/deploy.md."""
