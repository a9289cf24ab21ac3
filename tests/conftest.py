import os

from exporter.passes.manager import VERIFY_VARIABLE

# In the environment, so that it also reaches the processes that tests start.
os.environ[VERIFY_VARIABLE] = "1"
