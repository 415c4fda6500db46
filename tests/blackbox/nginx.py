"""A real nginx on loopback."""

import getpass
import grp
import os

from harness import free_port, listens, tool, wait_for

NGINX = tool("services/sbin/nginx")


def serve(case, server, http=""):
    """Starts one with these directives for its server, for as long as the test lasts. Returns its port."""
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    (case.folder / "nginx.conf").write_text(f"""
        user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path nginx;" for kind in kinds)}
            {http}
            server {{ listen 127.0.0.1:{port}; {server} }}
        }}
    """)
    nginx = case.start(NGINX, "-p", case.folder, "-c", "nginx.conf", "-e", "nginx.log")

    def is_up():
        case.assertIsNone(nginx.poll(), nginx.poll() and nginx.stderr.read())
        return listens(port)

    wait_for(is_up, "nginx")
    return port
