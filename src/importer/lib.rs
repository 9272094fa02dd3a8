//! Reads container images from registries and files, and sends them to a service as plain tars.
