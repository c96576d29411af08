openapi: 3.0.3
info:
  title: Husk
  version: 0.1.0
  description: >-
    The API of husk-vmm, as HTTP/1.1 on a Unix socket. It is Firecracker's API, extended.
    `x-husk: true` marks what Firecracker does not have. In a request, any optional field may be
    null. In an answer, only those marked `nullable` can be.
  license: {name: Apache-2.0}
paths:
  /:
    get:
      summary: The VM's id and state
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/InstanceInfo"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /actions:
    put:
      summary: Start the VM, or act on it
      parameters:
        - {name: paused, in: query, description: For InstanceStart, schema: {type: boolean}}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Action"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /agent:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    get:
      summary: The guest agent's status
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/AgentReply"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /agent/archive:
    parameters:
      - {name: path, in: query, required: true, schema: {type: string}}
      - {name: timeout_ms, in: query, schema: {type: integer}}
    get:
      summary: Read a file or a folder of the guest's as a tar archive
      x-husk: true
      responses:
        "200": {description: OK, content: {application/x-tar: {schema: {type: string, format: binary}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Unpack a tar archive into a folder in the guest
      x-husk: true
      requestBody: {required: true, content: {application/x-tar: {schema: {type: string, format: binary}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /agent/credentials:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Set a user's SSH keys or password
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentCredentials"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /agent/exec:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Run a program in the guest and wait for it
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentExec"}}}}
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/AgentReply"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /agent/exec-stream:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Run a program, and upgrade to its frames (husk-exec-1)
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentExec"}}}}
      responses:
        "101": {description: Upgraded}
        default: {$ref: "#/components/responses/Refused"}
  /agent/files:
    parameters:
      - {name: path, in: query, required: true, schema: {type: string}}
      - {name: mode, in: query, schema: {type: string}}
      - {name: timeout_ms, in: query, schema: {type: integer}}
    get:
      summary: Read a file of the guest's
      x-husk: true
      responses:
        "200": {description: OK, content: {application/octet-stream: {schema: {type: string, format: binary}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Write a file in the guest
      x-husk: true
      requestBody: {required: true, content: {application/octet-stream: {schema: {type: string, format: binary}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /agent/filesystems:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    get:
      summary: Whether the guest's file systems are frozen
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/AgentReply"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Freeze or thaw the guest's file systems
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentFilesystems"}}}}
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/AgentReply"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /agent/forward:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Upgrade to a TCP connection inside the guest (tcp)
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentForward"}}}}
      responses:
        "101": {description: Upgraded}
        default: {$ref: "#/components/responses/Refused"}
  /agent/info:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    get:
      summary: All that the agent tells about the guest
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/AgentReply"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /agent/info/{topic}:
    parameters:
      - {name: topic, in: path, required: true, schema: {type: string}}
      - {name: timeout_ms, in: query, schema: {type: integer}}
    get:
      summary: One topic
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/AgentReply"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /agent/mounts:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Mount a shared folder in the guest
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentMount"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /agent/network:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Set the guest's addresses, routes and DNS
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentNetwork"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /agent/time:
    parameters:
      - {name: timeout_ms, in: query, schema: {type: integer}}
    put:
      summary: Set the guest's clock
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/AgentTime"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /balloon:
    get:
      summary: The balloon's settings
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/Balloon"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Add the balloon, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Balloon"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Resize the balloon
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/BalloonUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /balloon/hinting/start:
    patch:
      summary: Not supported
      responses:
        default: {$ref: "#/components/responses/Refused"}
  /balloon/hinting/status:
    get:
      summary: Not supported
      responses:
        default: {$ref: "#/components/responses/Refused"}
  /balloon/hinting/stop:
    patch:
      summary: Not supported
      responses:
        default: {$ref: "#/components/responses/Refused"}
  /balloon/statistics:
    get:
      summary: The guest's memory statistics
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/BalloonStats"}}}}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change how often statistics are taken
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/BalloonStatsUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /boot-source:
    put:
      summary: Set the kernel or firmware, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/BootSource"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /console:
    put:
      summary: Set the ports of the virtio console, before boot
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Console"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /cpu-config:
    put:
      summary: Change CPUID and MSRs, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/CpuConfig"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /descriptors:
    put:
      summary: Lend the descriptors attached with SCM_RIGHTS
      x-husk: true
      parameters:
        - {name: Husk-Hold, in: header, description: The hold with which the descriptors are closed, schema: {type: integer}}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Descriptors"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      summary: Close the descriptors that were lent under a name
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Descriptors"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /display:
    put:
      x-husk: true
      summary: Add a screen, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Display"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /display/screenshot:
    get:
      x-husk: true
      summary: A picture of the screen
      responses:
        "200": {description: The picture, content: {image/png: {schema: {type: string, format: binary}}}}
        default: {$ref: "#/components/responses/Refused"}
  /drives/{drive_id}:
    parameters:
      - {name: drive_id, in: path, required: true, schema: {type: string}}
    put:
      summary: Add a drive, or before boot replace it
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Drive"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      summary: Remove a drive. After boot, ask the guest to let go of it and wait
      requestBody: {required: false, content: {application/json: {schema: {$ref: "#/components/schemas/Unplug"}}}}
      responses:
        "204": {description: Done}
        "409": {$ref: "#/components/responses/GuestTimedOut"}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change a drive's file, size or rate limit
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/DriveUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /drives/{drive_id}/medium:
    parameters:
      - {name: drive_id, in: path, required: true, schema: {type: string}}
    put:
      summary: Put a disc in a CD-ROM drive, or empty it, after boot
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Medium"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /entropy:
    put:
      summary: Add the random number generator, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Entropy"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /events:
    get:
      summary: Recent events, then new ones until the VM ends
      x-husk: true
      responses:
        "200": {description: OK, content: {application/x-ndjson: {schema: {$ref: "#/components/schemas/Event"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /filesystems/{fs_id}:
    parameters:
      - {name: fs_id, in: path, required: true, schema: {type: string}}
    put:
      summary: Add a virtio-fs device, or before boot replace it
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Filesystem"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      summary: Remove a virtio-fs device. After boot, ask the guest to let go of it and wait
      x-husk: true
      requestBody: {required: false, content: {application/json: {schema: {$ref: "#/components/schemas/Unplug"}}}}
      responses:
        "204": {description: Done}
        "409": {$ref: "#/components/responses/GuestTimedOut"}
        default: {$ref: "#/components/responses/Refused"}
  /health:
    get:
      summary: Whether every thread answers
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}}
        "503": {description: Something is wrong, content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /hotplug/memory:
    get:
      summary: How much memory is plugged
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/MemoryHotplugStatus"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Add pluggable memory, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MemoryHotplug"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Ask the guest to plug or unplug memory
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MemoryHotplugUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /jobs:
    get:
      summary: The long jobs that are running, with their progress
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Job"}}}}}
        default: {$ref: "#/components/responses/Refused"}
  /jobs/{job_id}:
    parameters:
      - {name: job_id, in: path, required: true, schema: {type: integer}}
    delete:
      summary: Cancel a job. The request that started it then fails
      x-husk: true
      responses:
        "204": {description: The job has been told to stop}
        default: {$ref: "#/components/responses/Refused"}
  /logger:
    put:
      summary: Set up the log
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Logger"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /machine-config:
    get:
      summary: Processors and memory
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/MachineConfig"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Set processors and memory, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MachineConfig"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change some of that before boot, or vcpu_count alone after it
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MachineConfigUpdate"}}}}
      responses:
        "204": {description: Done}
        "409": {$ref: "#/components/responses/GuestTimedOut"}
        default: {$ref: "#/components/responses/Refused"}
  /metrics:
    get:
      summary: Metrics for Prometheus
      x-husk: true
      responses:
        "200": {description: OK, content: {text/plain: {schema: {type: string}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Set where JSON metrics go, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Metrics"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /migration:
    get:
      summary: The status of the latest migration
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/Migration"}}}}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      summary: Cancel the migration that is under way
      x-husk: true
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /migration/receive:
    put:
      summary: Wait for a running VM like the configured one, instead of booting
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MigrationReceive"}}}}
      responses:
        "200": {description: It has begun, content: {application/json: {schema: {$ref: "#/components/schemas/Migration"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /migration/rollback:
    put:
      summary: Take back a VM whose migration is unresolved, once its target has ended
      x-husk: true
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /migration/send:
    put:
      summary: Send the VM to another VMM, and then end
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MigrationSend"}}}}
      responses:
        "200": {description: It has begun, content: {application/json: {schema: {$ref: "#/components/schemas/Migration"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /mmds:
    get:
      summary: The metadata
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/Document"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Replace the metadata
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Document"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change the metadata by a JSON merge patch
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Document"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /mmds/config:
    put:
      summary: Serve the metadata on interfaces, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MmdsConfig"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /network-interfaces/{iface_id}:
    parameters:
      - {name: iface_id, in: path, required: true, schema: {type: string}}
    put:
      summary: Add an interface, or before boot replace it
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NetworkInterface"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      summary: Remove an interface. After boot, ask the guest to let go of it and wait
      requestBody: {required: false, content: {application/json: {schema: {$ref: "#/components/schemas/Unplug"}}}}
      responses:
        "204": {description: Done}
        "409": {$ref: "#/components/responses/GuestTimedOut"}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change an interface's rate limits
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NetworkInterfaceUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /pmem/{id}:
    parameters:
      - {name: id, in: path, required: true, schema: {type: string}}
    put:
      summary: Add persistent memory, or before boot replace it
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Pmem"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      summary: Remove persistent memory. After boot, ask the guest to let go of it and wait
      requestBody: {required: false, content: {application/json: {schema: {$ref: "#/components/schemas/Unplug"}}}}
      responses:
        "204": {description: Done}
        "409": {$ref: "#/components/responses/GuestTimedOut"}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change its rate limit
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/PmemUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /serial:
    put:
      summary: Redirect or limit the serial port, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Serial"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /snapshot/blockers:
    get:
      summary: The devices that keep the VM from being saved
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/SnapshotBlocker"}}}}}
        default: {$ref: "#/components/responses/Refused"}
  /snapshot/create:
    put:
      summary: Save the paused VM
      parameters:
        - {name: Husk-Hold, in: header, description: The hold that the client owns, schema: {type: integer}}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotCreate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /snapshot/live:
    put:
      summary: Save the VM and copy its images while it runs, with a short pause at the end
      x-husk: true
      parameters:
        - {name: Husk-Hold, in: header, description: The hold that the client owns, schema: {type: integer}}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/LiveSnapshot"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /snapshot/load:
    put:
      summary: Restore a VM, instead of booting one
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotLoad"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /version:
    get:
      summary: The API level and Husk's version
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/Version"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /vm:
    patch:
      summary: Pause or resume
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/VmUpdate"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /vm/config:
    get:
      summary: The whole configuration
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/VmConfig"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Replace the whole configuration, before boot
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/VmConfig"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /vm/hold:
    get:
      summary: The hold that is on the VM
      x-husk: true
      responses:
        "200": {description: OK, content: {application/json: {schema: {$ref: "#/components/schemas/Hold"}}}}
        default: {$ref: "#/components/responses/Refused"}
    put:
      summary: Keep the VM paused and unchanged until this connection is closed
      x-husk: true
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/HoldRequest"}}}}
      responses:
        "200": {description: One line. The answer ends with the hold, content: {application/x-ndjson: {schema: {$ref: "#/components/schemas/Hold"}}}}
        default: {$ref: "#/components/responses/Refused"}
  /vsock:
    put:
      summary: Add the vsock device, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Vsock"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /watchdog:
    put:
      x-husk: true
      summary: Add a watchdog, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Watchdog"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
components:
  responses:
    GuestTimedOut:
      description: The guest has been asked, and has not answered in time. The request stands.
      content: {application/json: {schema: {$ref: "#/components/schemas/Fault"}}}
    Refused:
      description: Nothing has changed. The status is 400 unless docs/api.md or docs/agent.md gives another.
      content: {application/json: {schema: {$ref: "#/components/schemas/Fault"}}}
  schemas:
    Action:
      type: object
      required: [action_type]
      properties:
        action_type: {type: string, enum: [InstanceStart, FlushMetrics, SendCtrlAltDel, PressPowerButton, Shutdown, Reboot, Reset, PowerOff]}
    AgentExec:
      type: object
      required: [command]
      properties:
        command: {type: array, items: {type: string}}
        env: {type: object}
        stdin: {type: string}
        working_dir: {type: string}
        user: {type: string}
        tty: {type: object}
    AgentCredentials:
      type: object
      required: [user]
      properties:
        user: {type: string}
        ssh_keys: {type: array, items: {type: string}, description: They replace all of the user's authorized keys}
        password: {type: string}
    AgentFilesystems:
      type: object
      required: [state]
      properties:
        state: {type: string, enum: [frozen, thawed]}
        thaw_after_ms: {type: integer, description: "With frozen: the VMM thaws the guest after this long"}
    AgentForward:
      type: object
      required: [port]
      properties:
        port: {type: integer}
        address: {type: string}
    AgentMount:
      type: object
      required: [tag, path]
      properties:
        tag: {type: string}
        path: {type: string}
        read_only: {type: boolean}
    AgentNetwork:
      type: object
      properties:
        interfaces: {type: array, items: {type: object}}
        dns_servers: {type: array, items: {type: string}}
        search_domains: {type: array, items: {type: string}}
        host_name: {type: string}
    AgentReply:
      type: object
    AgentTime:
      type: object
      properties:
        time: {type: integer}
    BackingImage:
      type: object
      required: [path]
      properties:
        path: {type: string}
        format: {type: string, enum: [raw, qcow2]}
        data_file: {type: string}
    Balloon:
      type: object
      nullable: true
      required: [amount_mib, deflate_on_oom]
      properties:
        amount_mib: {type: integer}
        deflate_on_oom: {type: boolean}
        stats_polling_interval_s: {type: integer}
        free_page_hinting: {type: boolean}
        free_page_reporting: {type: boolean}
    BalloonStats:
      type: object
      required: [target_pages, actual_pages, target_mib, actual_mib]
      properties:
        target_pages: {type: integer}
        actual_pages: {type: integer}
        target_mib: {type: integer}
        actual_mib: {type: integer}
        swap_in: {type: integer}
        swap_out: {type: integer}
        major_faults: {type: integer}
        minor_faults: {type: integer}
        free_memory: {type: integer}
        total_memory: {type: integer}
        available_memory: {type: integer}
        disk_caches: {type: integer}
        hugetlb_allocations: {type: integer}
        hugetlb_failures: {type: integer}
        oom_kill: {type: integer}
        alloc_stall: {type: integer}
        async_scan: {type: integer}
        direct_scan: {type: integer}
        async_reclaim: {type: integer}
        direct_reclaim: {type: integer}
    BalloonStatsUpdate:
      type: object
      required: [stats_polling_interval_s]
      properties:
        stats_polling_interval_s: {type: integer}
    BalloonUpdate:
      type: object
      required: [amount_mib]
      properties:
        amount_mib: {type: integer}
    BootSource:
      type: object
      nullable: true
      properties:
        kernel_image_path: {type: string}
        initrd_path: {type: string, nullable: true}
        boot_args: {type: string, nullable: true}
        firmware_path: {type: string, x-husk: true}
        fw_cfg: {type: array, items: {$ref: "#/components/schemas/FwCfgFile"}, x-husk: true}
        uefi: {$ref: "#/components/schemas/Uefi"}
    Console:
      type: object
      required: [ports]
      properties:
        ports: {type: array, items: {$ref: "#/components/schemas/ConsolePort"}}
    ConsolePort:
      type: object
      properties:
        name: {type: string}
        console: {type: boolean}
        socket: {type: string}
        file: {type: string}
    CpuConfig:
      type: object
      nullable: true
      properties:
        kvm_capabilities: {type: array, items: {type: string}}
        cpuid_modifiers: {type: array, items: {$ref: "#/components/schemas/CpuidLeafModifier"}}
        msr_modifiers: {type: array, items: {$ref: "#/components/schemas/MsrModifier"}}
    CpuidLeafModifier:
      type: object
      required: [leaf, subleaf, flags, modifiers]
      properties:
        leaf: {type: string}
        subleaf: {type: string}
        flags: {type: integer}
        modifiers: {type: array, items: {$ref: "#/components/schemas/CpuidRegisterModifier"}}
    CpuidRegisterModifier:
      type: object
      required: [register, bitmap]
      properties:
        register: {type: string, enum: [eax, ebx, ecx, edx]}
        bitmap: {type: string}
    Descriptors:
      type: object
      required: [name]
      properties:
        name: {type: string}
    Document:
      type: object
    Display:
      type: object
      x-husk: true
      properties:
        vnc_socket: {type: string}
        video_bios_path: {type: string}
        tablet: {type: boolean}
    Drive:
      type: object
      required: [drive_id, is_root_device]
      properties:
        drive_id: {type: string}
        is_root_device: {type: boolean}
        partuuid: {type: string, nullable: true}
        path_on_host: {type: string, nullable: true}
        is_read_only: {type: boolean, nullable: true}
        cache_type: {type: string, enum: [Unsafe, Writeback]}
        io_engine: {type: string, enum: [Sync, Async, null], nullable: true}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
        socket: {type: string, nullable: true}
        format: {type: string, enum: [raw, qcow2], x-husk: true}
        backing: {type: array, items: {$ref: "#/components/schemas/BackingImage"}, x-husk: true}
        data_file: {type: string, x-husk: true}
        direct: {type: boolean, x-husk: true}
        num_queues: {type: integer, minimum: 1, maximum: 32, x-husk: true}
        boot_order: {type: integer, x-husk: true}
        serial: {type: string, x-husk: true}
        on_error: {type: string, enum: [Pause, Report], x-husk: true}
        bus: {type: string, enum: [virtio, scsi], x-husk: true}
        cdrom: {type: boolean, x-husk: true}
        shareable: {type: boolean, x-husk: true}
        fixed: {type: boolean, x-husk: true}
    DriveOverride:
      type: object
      required: [drive_id, path_on_host]
      properties:
        drive_id: {type: string}
        path_on_host: {type: string}
        format: {type: string, enum: [raw, qcow2]}
        backing: {type: array, items: {$ref: "#/components/schemas/BackingImage"}}
        direct: {type: boolean}
    DriveUpdate:
      type: object
      required: [drive_id]
      properties:
        drive_id: {type: string}
        path_on_host: {type: string}
        size_bytes: {type: integer, x-husk: true}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    Entropy:
      type: object
      nullable: true
      properties:
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    Event:
      type: object
      required: [time_ms, event]
      properties:
        time_ms: {type: integer}
        event: {type: string}
        reason: {type: string}
        status: {type: integer}
        message: {type: string}
        agent: {type: string}
        device: {type: string}
        drive_id: {type: string}
        error: {type: string}
        done_bytes: {type: integer}
        total_bytes: {type: integer}
        vcpu_count: {type: integer}
        action: {type: string}
    Fault:
      type: object
      required: [fault_message]
      properties:
        fault_message: {type: string}
        kind: {type: string, x-husk: true}
    Filesystem:
      type: object
      x-husk: true
      required: [fs_id, tag, socket]
      properties:
        fs_id: {type: string}
        tag: {type: string, minLength: 1, maxLength: 36}
        socket: {type: string}
    FilesystemOverride:
      type: object
      x-husk: true
      required: [fs_id, socket]
      properties:
        fs_id: {type: string}
        socket: {type: string}
    FwCfgFile:
      type: object
      required: [name, path]
      properties:
        name: {type: string}
        path: {type: string}
    Health:
      type: object
      required: [healthy, culprits]
      properties:
        healthy: {type: boolean}
        culprits: {type: object}
    Hold:
      type: object
      required: [hold_id, reason]
      properties:
        hold_id: {type: integer}
        reason: {type: string}
    HoldRequest:
      type: object
      required: [reason]
      properties:
        reason: {type: string}
        keep_running: {type: boolean, description: Leaves it to a live snapshot to pause the VM}
    InstanceInfo:
      type: object
      required: [app_name, id, state, vmm_version]
      properties:
        app_name: {type: string}
        id: {type: string}
        state: {type: string, enum: [Not started, Running, Paused]}
        vmm_version: {type: string}
    Job:
      type: object
      required: [job_id, kind, done_bytes, total_bytes]
      properties:
        job_id: {type: integer}
        kind: {type: string, enum: [snapshot, migration]}
        done_bytes: {type: integer}
        total_bytes: {type: integer}
    Logger:
      type: object
      nullable: true
      properties:
        log_path: {type: string}
        level: {type: string}
        show_level: {type: boolean}
        show_log_origin: {type: boolean}
        module: {type: string}
    MachineConfig:
      type: object
      required: [vcpu_count, mem_size_mib]
      properties:
        vcpu_count: {type: integer, minimum: 1, maximum: 254}
        max_vcpu_count: {type: integer, minimum: 1, maximum: 254, x-husk: true}
        mem_size_mib: {type: integer, minimum: 1, maximum: 4194304}
        smt: {type: boolean}
        track_dirty_pages: {type: boolean}
        huge_pages: {type: string, enum: [None, Transparent, 2M, 1G]}
        shared_memory: {type: boolean, x-husk: true}
        cpu_template: {type: string, enum: [None, C3, T2, T2S, T2CL, T2A, x86-64-v2, x86-64-v3, x86-64-v4]}
        sockets: {type: integer, x-husk: true}
        threads_per_core: {type: integer, minimum: 1, x-husk: true}
        max_device_count: {type: integer, maximum: 160, x-husk: true}
        on_reset: {type: string, enum: [Exit, Restart], x-husk: true}
        uuid: {type: string, x-husk: true}
        serial_number: {type: string, x-husk: true}
        busy_poll_us: {type: integer, x-husk: true}
        pci_layout: {type: string, enum: [RootBus, RootPorts], x-husk: true}
        vcpu_affinity: {type: array, items: {type: integer}, x-husk: true}
    MachineConfigUpdate:
      type: object
      properties:
        vcpu_count: {type: integer, minimum: 1, maximum: 254}
        max_vcpu_count: {type: integer, minimum: 1, maximum: 254, x-husk: true}
        mem_size_mib: {type: integer, minimum: 1, maximum: 4194304}
        smt: {type: boolean}
        track_dirty_pages: {type: boolean}
        huge_pages: {type: string, enum: [None, Transparent, 2M, 1G]}
        shared_memory: {type: boolean, x-husk: true}
        cpu_template: {type: string, enum: [None, C3, T2, T2S, T2CL, T2A, x86-64-v2, x86-64-v3, x86-64-v4]}
        sockets: {type: integer, x-husk: true}
        threads_per_core: {type: integer, minimum: 1, x-husk: true}
        max_device_count: {type: integer, maximum: 160, x-husk: true}
        on_reset: {type: string, enum: [Exit, Restart], x-husk: true}
        uuid: {type: string, x-husk: true}
        serial_number: {type: string, x-husk: true}
        busy_poll_us: {type: integer, x-husk: true}
        pci_layout: {type: string, enum: [RootBus, RootPorts], x-husk: true}
        vcpu_affinity: {type: array, items: {type: integer}, x-husk: true}
    Medium:
      type: object
      x-husk: true
      properties:
        path_on_host: {type: string, nullable: true}
        format: {type: string, enum: [raw, qcow2]}
        backing: {type: array, items: {$ref: "#/components/schemas/BackingImage"}}
        data_file: {type: string, nullable: true}
        force: {type: boolean, default: false}
    MemoryBackend:
      type: object
      required: [backend_type, backend_path]
      properties:
        backend_type: {type: string, enum: [File, Uffd]}
        backend_path: {type: string}
    MemoryHotplug:
      type: object
      nullable: true
      required: [total_size_mib]
      properties:
        total_size_mib: {type: integer}
        slot_size_mib: {type: integer}
        block_size_mib: {type: integer}
    MemoryHotplugStatus:
      type: object
      required: [total_size_mib, slot_size_mib, block_size_mib, plugged_size_mib, requested_size_mib]
      properties:
        total_size_mib: {type: integer}
        slot_size_mib: {type: integer}
        block_size_mib: {type: integer}
        plugged_size_mib: {type: integer}
        requested_size_mib: {type: integer}
    MemoryHotplugUpdate:
      type: object
      required: [requested_size_mib]
      properties:
        requested_size_mib: {type: integer}
    Metrics:
      type: object
      nullable: true
      required: [metrics_path]
      properties:
        metrics_path: {type: string}
        emit_id: {type: boolean}
        properties: {type: object}
    MmdsConfig:
      type: object
      nullable: true
      required: [network_interfaces]
      properties:
        version: {type: string, enum: [V1, V2]}
        network_interfaces: {type: array, items: {type: string}}
        ipv4_address: {type: string, nullable: true}
        imds_compat: {type: boolean}
    MsrModifier:
      type: object
      required: [addr, bitmap]
      properties:
        addr: {type: string}
        bitmap: {type: string}
    NetworkInterface:
      type: object
      required: [iface_id, host_dev_name]
      properties:
        iface_id: {type: string}
        host_dev_name: {type: string}
        guest_mac: {type: string, nullable: true}
        mtu: {type: integer, minimum: 68, maximum: 65535}
        rx_rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
        tx_rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
        vhost_net: {type: boolean, x-husk: true}
        num_queue_pairs: {type: integer, minimum: 1, maximum: 32, x-husk: true}
    NetworkInterfaceUpdate:
      type: object
      required: [iface_id]
      properties:
        iface_id: {type: string}
        rx_rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
        tx_rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    NetworkOverride:
      type: object
      required: [iface_id, host_dev_name]
      properties:
        iface_id: {type: string}
        host_dev_name: {type: string}
    PathOverride:
      type: object
      x-husk: true
      properties:
        path: {type: string}
    Pmem:
      type: object
      required: [id, path_on_host]
      properties:
        id: {type: string}
        path_on_host: {type: string}
        root_device: {type: boolean}
        read_only: {type: boolean}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    PmemUpdate:
      type: object
      required: [id]
      properties:
        id: {type: string}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    RateLimiter:
      type: object
      nullable: true
      properties:
        bandwidth: {$ref: "#/components/schemas/TokenBucket"}
        ops: {$ref: "#/components/schemas/TokenBucket"}
    Serial:
      type: object
      properties:
        serial_out_path: {type: string, nullable: true}
        rate_limiter: {$ref: "#/components/schemas/TokenBucket"}
    SnapshotBlocker:
      type: object
      x-husk: true
      required: [device, reason]
      properties:
        device: {type: string}
        reason: {type: string}
    LiveSnapshot:
      type: object
      required: [snapshot_path, mem_file_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string}
        image_copies:
          type: array
          items:
            type: object
            required: [path, copy_path]
            properties:
              path: {type: string, description: A file of a drive}
              copy_path: {type: string, description: An empty file}
    Migration:
      type: object
      required: [job_id, direction, phase, connection, transferred_bytes, remaining_bytes, rounds, throttle_percent, elapsed_ms]
      properties:
        job_id: {type: integer}
        direction: {type: string, enum: [send, receive]}
        phase: {type: string, enum: [waiting, precopy, switchover, completed, failed, cancelled, unresolved]}
        connection: {type: string}
        transferred_bytes: {type: integer}
        remaining_bytes: {type: integer}
        rounds: {type: integer}
        throttle_percent: {type: integer}
        downtime_ms: {type: integer, nullable: true}
        elapsed_ms: {type: integer}
        error: {type: string, nullable: true}
    MigrationReceive:
      type: object
      required: [connection]
      properties:
        connection: {type: string, description: "A Unix socket that was lent, or a path to listen on"}
        copy_drives: {type: array, items: {type: string}, description: The drives whose top image is replaced by the source's}
    MigrationSend:
      type: object
      required: [connection]
      properties:
        connection: {type: string, description: "A Unix socket that was lent, or the path of one to connect to"}
        max_downtime_ms: {type: integer, default: 300}
        bandwidth_bytes: {type: integer, minimum: 1048576, description: The most to send in a second while the VM runs}
        timeout_ms: {type: integer, default: 3600000}
    SnapshotCreate:
      type: object
      required: [snapshot_path, mem_file_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string}
        snapshot_type: {type: string, enum: [Full, Diff]}
    SnapshotLoad:
      type: object
      required: [snapshot_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string}
        mem_backend: {$ref: "#/components/schemas/MemoryBackend"}
        enable_diff_snapshots: {type: boolean}
        track_dirty_pages: {type: boolean}
        resume_vm: {type: boolean}
        clock_realtime: {type: boolean}
        huge_pages: {type: string, enum: [Snapshot, None, Transparent, 2M, 1G]}
        network_overrides: {type: array, items: {$ref: "#/components/schemas/NetworkOverride"}}
        vsock_override: {$ref: "#/components/schemas/VsockOverride"}
        drive_overrides: {type: array, items: {$ref: "#/components/schemas/DriveOverride"}, x-husk: true}
        vnc_override: {$ref: "#/components/schemas/PathOverride"}
        uefi_vars_override: {$ref: "#/components/schemas/PathOverride"}
        filesystem_overrides: {type: array, items: {$ref: "#/components/schemas/FilesystemOverride"}, x-husk: true}
        shared_memory: {type: boolean, x-husk: true}
        console_override: {$ref: "#/components/schemas/Console"}
    TokenBucket:
      type: object
      nullable: true
      required: [size, refill_time]
      properties:
        size: {type: integer}
        one_time_burst: {type: integer, nullable: true}
        refill_time: {type: integer}
    Uefi:
      type: object
      x-husk: true
      required: [code_path]
      properties:
        code_path: {type: string}
        vars_template_path: {type: string}
        vars_path: {type: string}
        smm: {type: boolean}
    Unplug:
      type: object
      x-husk: true
      properties:
        timeout_ms: {type: integer, default: 30000}
        force: {type: boolean, default: false}
    Version:
      type: object
      required: [firecracker_version, husk_version]
      properties:
        firecracker_version: {type: string}
        husk_version: {type: string, x-husk: true}
    VmConfig:
      type: object
      properties:
        boot-source: {$ref: "#/components/schemas/BootSource"}
        machine-config: {$ref: "#/components/schemas/MachineConfig"}
        cpu-config: {$ref: "#/components/schemas/CpuConfig"}
        drives: {type: array, items: {$ref: "#/components/schemas/Drive"}}
        network-interfaces: {type: array, items: {$ref: "#/components/schemas/NetworkInterface"}}
        vsock: {$ref: "#/components/schemas/Vsock"}
        entropy: {$ref: "#/components/schemas/Entropy"}
        balloon: {$ref: "#/components/schemas/Balloon"}
        pmem: {type: array, items: {$ref: "#/components/schemas/Pmem"}}
        filesystems: {type: array, items: {$ref: "#/components/schemas/Filesystem"}, x-husk: true}
        memory-hotplug: {$ref: "#/components/schemas/MemoryHotplug"}
        mmds-config: {$ref: "#/components/schemas/MmdsConfig"}
        logger: {$ref: "#/components/schemas/Logger"}
        metrics: {$ref: "#/components/schemas/Metrics"}
        serial: {$ref: "#/components/schemas/Serial"}
        console: {$ref: "#/components/schemas/Console"}
        display: {$ref: "#/components/schemas/Display"}
        watchdog: {$ref: "#/components/schemas/Watchdog"}
    VmUpdate:
      type: object
      required: [state]
      properties:
        state: {type: string, enum: [Paused, Resumed]}
    Vsock:
      type: object
      nullable: true
      required: [guest_cid, uds_path]
      properties:
        guest_cid: {type: integer, minimum: 3, maximum: 4294967294}
        uds_path: {type: string}
        vsock_id: {type: string}
    VsockOverride:
      type: object
      required: [uds_path]
      properties:
        uds_path: {type: string}
    Watchdog:
      type: object
      x-husk: true
      properties:
        action: {type: string, enum: [Reset, PowerOff, Shutdown], default: Reset}
