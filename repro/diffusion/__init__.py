"""The mathematics. It does not depend on files, configs or device selection."""
