plugin: kubevirt.core.kubevirt
host_format: "{name}"
