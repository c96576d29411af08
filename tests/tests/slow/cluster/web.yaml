apiVersion: v1
kind: Namespace
metadata:
  name: vms
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Secret
metadata: { name: keys }
stringData:
  key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA from-secret
---
apiVersion: v1
kind: ConfigMap
metadata: { name: settings }
data: { mode: from-config-map }
---
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: web
spec:
  runStrategy: Manual
  instancetype: { name: u1.nano }
  preference: { name: debian }
  template:
    spec:
      hostname: www
      subdomain: peers
      terminationGracePeriodSeconds: 300
      readinessProbe:
        exec:
          command: [/usr/bin/test, -e, /run/cluster-api/bootstrap-success.complete]
        initialDelaySeconds: 10
        periodSeconds: 20
        timeoutSeconds: 15
      accessCredentials:
        - sshPublicKey:
            source: { secret: { secretName: keys } }
            propagationMethod: { noCloud: {} }
        - sshPublicKey:
            source: { secret: { secretName: keys } }
            propagationMethod: { qemuGuestAgent: { users: [backup] } }
      domain:
        firmware:
          bootloader:
            # Secure Boot, which another test covers, takes minutes on the node's emulated processor.
            efi: { persistent: true, secureBoot: false }
        devices:
          interfaces:
            - { name: default, masquerade: {} }
          disks:
            - { name: root }
            - { name: seed, cdrom: { bus: sata } }
            - { name: files, disk: { bus: sata } }
            - { name: block }
            - { name: account, cdrom: {} }
          filesystems:
            - { name: settings, virtiofs: {} }
      networks:
        - { name: default, pod: {} }
      volumes:
        - { name: root, containerDisk: { image: "localhost/cloud-disk:test" } }
        - { name: files, persistentVolumeClaim: { claimName: files } }
        - { name: block, persistentVolumeClaim: { claimName: block } }
        - { name: account, serviceAccount: { serviceAccountName: default } }
        - { name: settings, configMap: { name: settings } }
        - name: seed
          cloudInitNoCloud:
            networkData: |
              version: 2
              ethernets:
                enp1s0: { addresses: [10.0.2.2/24], gateway4: 10.0.2.1 }
            userData: |
              #cloud-config
              users: [default]
              bootcmd:
                - install -d -o backup /var/backups
              write_files:
                - path: /run/cluster-api/bootstrap-success.complete
                  content: success
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.22
  # As `virtctl expose` writes it.
  selector:
    vmi.kubevirt.io/id: web
  ports:
    - port: 2222
      targetPort: 22
---
apiVersion: v1
kind: Service
metadata:
  name: peers
spec:
  clusterIP: None
  selector:
    vmi.kubevirt.io/id: web
