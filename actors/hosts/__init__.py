"""Running on the hosts of `ray up`: Ray on each, and the supervisor on the head."""
