# A VirtualMachine and its Service, as `kubectl get -o yaml` prints them.
apiVersion: v1
kind: List
metadata:
  resourceVersion: ""
items:
- apiVersion: kubevirt.io/v1
  kind: VirtualMachine
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: '{}'
    creationTimestamp: "2025-03-01T10:00:00Z"
    finalizers:
    - kubevirt.io/virtualMachineControllerFinalize
    generation: 3
    managedFields:
    - manager: kubectl
      fieldsV1:
        f:spec: {}
    name: db
    namespace: shop
    uid: 0b0e7c1e-7f0a-4c57-9f0e-3f6a1d2b4c5d
  spec:
    runStrategy: Always
    dataVolumeTemplates:
    - metadata:
        creationTimestamp: null
        name: db-root
      spec:
        source:
          blank: {}
        storage:
          volumeMode: Block
    template:
      metadata:
        creationTimestamp: null
        labels:
          app: db
      spec:
        architecture: amd64
        hostname: primary
        nodeSelector:
          disk: ssd
        terminationGracePeriodSeconds: 120
        livenessProbe:
          guestAgentPing: {}
        readinessProbe:
          tcpSocket:
            port: sql
        domain:
          cpu: {sockets: 2, cores: 1, threads: 2, model: host-model}
          features:
            acpi: {enabled: true}
          firmware:
            uuid: 5d307ca9-b3ef-428c-8861-06e72d69f223
            serial: "0042"
          machine:
            type: q35
          resources:
            requests: {memory: 1G}
            limits: {memory: 1G}
          devices:
            rng: {}
            networkInterfaceMultiqueue: true
            disks:
            - {name: root, serial: ROOT1, cache: none}
            - {name: golden-copy}
            - {name: settings, disk: {readonly: true}}
            interfaces:
            - name: default
              masquerade: {}
              ports:
              - {name: sql, port: 5432}
            - {name: storage, bridge: {}, macAddress: "02:00:00:00:00:07"}
        networks:
        - {name: default, pod: {}}
        - {name: storage, multus: {networkName: infra/vlan7}}
        volumes:
        - {name: root, dataVolume: {name: db-root}}
        - {name: golden-copy, ephemeral: {persistentVolumeClaim: {claimName: golden}}}
        - {name: settings, configMap: {name: db-settings}}
        - {name: swap, emptyDisk: {capacity: 2Gi}}
        - name: seed
          cloudInitConfigDrive:
            secretRef: {name: db-boot}
            networkDataBase64: e30K
  status:
    printableStatus: Running
- apiVersion: v1
  kind: Service
  metadata: {name: db, namespace: shop}
  spec:
    selector: {app: db}
    ports:
    - port: 5432
