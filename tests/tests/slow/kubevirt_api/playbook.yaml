- hosts: localhost
  gather_facts: false
  vars:
    template: "{{ (lookup('file', 'vm.yaml') | from_yaml).spec.template.spec }}"
  module_defaults:
    kubevirt.core.kubevirt_vm:
      name: ansible
      namespace: "{{ vm_namespace }}"
      spec: "{{ template }}"
      wait: true
      wait_sleep: 2
      wait_timeout: 900
  tasks:
    - name: Create
      kubevirt.core.kubevirt_vm: { run_strategy: Halted }
    - name: Start
      kubevirt.core.kubevirt_vm: { run_strategy: Always }
    - name: List
      kubevirt.core.kubevirt_vm_info: { namespace: "{{ vm_namespace }}", name: ansible }
      register: listed
    - ansible.builtin.meta: refresh_inventory
    - ansible.builtin.assert:
        that:
          - listed.resources[0].status.printableStatus == 'Running'
          - hostvars.ansible.ansible_host is match('10[.]')
    - name: Stop
      kubevirt.core.kubevirt_vm: { run_strategy: Halted }
