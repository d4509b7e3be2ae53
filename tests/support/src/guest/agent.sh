#!/bin/sh
# Runs the host's steps. A request is a length and a script. A reply is a status, two lengths and
# what the script printed. They pass through a container's FIFOs, or a serial port.
if [ -p /guest/channel.in ]; then
    exec </guest/channel.in >/guest/channel.out
else
    port=/dev/${CHANNEL:-ttyS1}
    exec <"$port" >"$port"
    stty raw -echo
fi
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
cd /guest
echo 0 0 0
while read -r length; do
    # Programs that an earlier step left running keep its files.
    rm -f script out err
    head -c "$length" >script
    (cd /work && exec sh -e /guest/script) </dev/null >out 2>err
    status=$? out=$(wc -c <out) err=$(wc -c <err)
    echo "$status $out $err"
    head -c "$out" out
    head -c "$err" err
done
