openapi: 3.0.3
info:
  title: Husk
  version: 0.1.0
  description: >-
    The API of husk-vmm, as HTTP/1.1 on a Unix socket. It is Firecracker's API, extended.
    `x-husk: true` marks what Firecracker does not have. Optional fields may be null.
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
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Descriptors"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
  /drives/{drive_id}:
    parameters:
      - {name: drive_id, in: path, required: true, schema: {type: string}}
    put:
      summary: Add or replace a drive, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Drive"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
    patch:
      summary: Change a drive's file or rate limit
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/DriveUpdate"}}}}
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
      summary: Change some of that, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MachineConfigUpdate"}}}}
      responses:
        "204": {description: Done}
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
      summary: Add or replace an interface, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/NetworkInterface"}}}}
      responses:
        "204": {description: Done}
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
      summary: Add or replace persistent memory, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Pmem"}}}}
      responses:
        "204": {description: Done}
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
  /snapshot/create:
    put:
      summary: Save the paused VM
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotCreate"}}}}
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
  /vsock:
    put:
      summary: Add the vsock device, before boot
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Vsock"}}}}
      responses:
        "204": {description: Done}
        default: {$ref: "#/components/responses/Refused"}
components:
  responses:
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
    AgentFilesystems:
      type: object
      required: [state]
      properties:
        state: {type: string, enum: [frozen, thawed]}
    AgentForward:
      type: object
      required: [port]
      properties:
        port: {type: integer}
        address: {type: string}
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
      properties:
        kernel_image_path: {type: string}
        initrd_path: {type: string}
        boot_args: {type: string}
        firmware_path: {type: string, x-husk: true}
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
    Drive:
      type: object
      required: [drive_id, is_root_device]
      properties:
        drive_id: {type: string}
        is_root_device: {type: boolean}
        partuuid: {type: string}
        path_on_host: {type: string}
        is_read_only: {type: boolean}
        cache_type: {type: string, enum: [Unsafe, Writeback]}
        io_engine: {type: string, enum: [Sync, Async]}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
        socket: {type: string}
        format: {type: string, enum: [raw, qcow2], x-husk: true}
        backing: {type: array, items: {$ref: "#/components/schemas/BackingImage"}, x-husk: true}
        data_file: {type: string, x-husk: true}
        direct: {type: boolean, x-husk: true}
        num_queues: {type: integer, minimum: 1, maximum: 32, x-husk: true}
        boot_order: {type: integer, x-husk: true}
        serial: {type: string, x-husk: true}
        on_error: {type: string, enum: [Pause, Report], x-husk: true}
    DriveOverride:
      type: object
      required: [drive_id, path_on_host]
      properties:
        drive_id: {type: string}
        path_on_host: {type: string}
        format: {type: string, enum: [raw, qcow2]}
        backing: {type: array, items: {$ref: "#/components/schemas/BackingImage"}}
    DriveUpdate:
      type: object
      required: [drive_id]
      properties:
        drive_id: {type: string}
        path_on_host: {type: string}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    Entropy:
      type: object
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
    Fault:
      type: object
      required: [fault_message]
      properties:
        fault_message: {type: string}
        kind: {type: string, x-husk: true}
    Health:
      type: object
      required: [healthy, culprits]
      properties:
        healthy: {type: boolean}
        culprits: {type: object}
    InstanceInfo:
      type: object
      required: [app_name, id, state, vmm_version]
      properties:
        app_name: {type: string}
        id: {type: string}
        state: {type: string, enum: [Not started, Running, Paused]}
        vmm_version: {type: string}
    Logger:
      type: object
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
        vcpu_count: {type: integer, minimum: 1, maximum: 32}
        mem_size_mib: {type: integer, minimum: 1, maximum: 4194304}
        smt: {type: boolean}
        track_dirty_pages: {type: boolean}
        huge_pages: {type: string, enum: [None, Transparent, 2M]}
        cpu_template: {type: string, enum: [None]}
        sockets: {type: integer, x-husk: true}
        on_reset: {type: string, enum: [Exit, Restart], x-husk: true}
        uuid: {type: string, x-husk: true}
        serial_number: {type: string, x-husk: true}
        busy_poll_us: {type: integer, x-husk: true}
    MachineConfigUpdate:
      type: object
      properties:
        vcpu_count: {type: integer, minimum: 1, maximum: 32}
        mem_size_mib: {type: integer, minimum: 1, maximum: 4194304}
        smt: {type: boolean}
        track_dirty_pages: {type: boolean}
        huge_pages: {type: string, enum: [None, Transparent, 2M]}
        cpu_template: {type: string, enum: [None]}
        sockets: {type: integer, x-husk: true}
        on_reset: {type: string, enum: [Exit, Restart], x-husk: true}
        uuid: {type: string, x-husk: true}
        serial_number: {type: string, x-husk: true}
        busy_poll_us: {type: integer, x-husk: true}
    MemoryBackend:
      type: object
      required: [backend_type, backend_path]
      properties:
        backend_type: {type: string, enum: [File, Uffd]}
        backend_path: {type: string}
    MemoryHotplug:
      type: object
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
      required: [metrics_path]
      properties:
        metrics_path: {type: string}
        emit_id: {type: boolean}
        properties: {type: object}
    MmdsConfig:
      type: object
      required: [network_interfaces]
      properties:
        version: {type: string, enum: [V1, V2]}
        network_interfaces: {type: array, items: {type: string}}
        ipv4_address: {type: string}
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
        guest_mac: {type: string}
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
      properties:
        bandwidth: {$ref: "#/components/schemas/TokenBucket"}
        ops: {$ref: "#/components/schemas/TokenBucket"}
    Serial:
      type: object
      properties:
        serial_out_path: {type: string}
        rate_limiter: {$ref: "#/components/schemas/TokenBucket"}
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
        huge_pages: {type: string, enum: [Snapshot, None, Transparent, 2M]}
        network_overrides: {type: array, items: {$ref: "#/components/schemas/NetworkOverride"}}
        vsock_override: {$ref: "#/components/schemas/VsockOverride"}
        drive_overrides: {type: array, items: {$ref: "#/components/schemas/DriveOverride"}, x-husk: true}
        console_override: {$ref: "#/components/schemas/Console"}
    TokenBucket:
      type: object
      required: [size, refill_time]
      properties:
        size: {type: integer}
        one_time_burst: {type: integer}
        refill_time: {type: integer}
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
        memory-hotplug: {$ref: "#/components/schemas/MemoryHotplug"}
        mmds-config: {$ref: "#/components/schemas/MmdsConfig"}
        logger: {$ref: "#/components/schemas/Logger"}
        metrics: {$ref: "#/components/schemas/Metrics"}
        serial: {$ref: "#/components/schemas/Serial"}
        console: {$ref: "#/components/schemas/Console"}
    VmUpdate:
      type: object
      required: [state]
      properties:
        state: {type: string, enum: [Paused, Resumed]}
    Vsock:
      type: object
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
