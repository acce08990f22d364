<domain type='kvm'>
  <name>vram-guest</name>
  <memory unit='GiB'>1</memory>
  <vcpu>2</vcpu>
  <!-- The daemon reads requests straight from guest memory, so that must be shared. -->
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw'/>
      <source file='/var/lib/libvirt/images/system.img'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <disk type='vhostuser' device='disk' snapshot='no'>
      <driver name='qemu' type='raw'/>
      <source type='unix' path='/run/vhost-user-vram/disk0.sock'>
        <!-- For a daemon that is started anew. Crashes and upgrades keep the connection. -->
        <reconnect enabled='yes' timeout='1'/>
      </source>
      <target dev='vdb' bus='virtio'/>
    </disk>
    <serial type='pty'/>
  </devices>
</domain>
