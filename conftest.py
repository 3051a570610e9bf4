pytest_plugins = ["kernelproof.pytest_plugin.hooks"]
