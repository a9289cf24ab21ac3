"""Where this package is installed."""

import os
from importlib import resources

# Ends in a separator, so that a frame is ours if its file starts with this.
PACKAGE_FOLDER = f"{resources.files('exporter')}{os.sep}"
